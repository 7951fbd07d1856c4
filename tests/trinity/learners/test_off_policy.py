"""`sac`, `td3` and `dqn`: their gradients by the papers' formulas, and what users do with them."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import forge
from forge import InputError
from forge.ethyr.torch.rl.one_member.deferred import Call
from forge.ethyr.torch.rl.one_member.traced_loss import NOISE
from forge.trinity import SAC, load_config
from forge.trinity.acting.learner_steps import LearnerSteps
from forge.trinity.runs import preflight, trial
from tests.pairs import toy
from tests.toys import QUICK, Noise, train_toy
from tests.trinity.learners.test_fused_update import assert_same_runs, step_by_step

SMALL = {"own.warm_up": 8, "own.batch_size": 12, "own.replay_ratio": 0.3}


def continuous():
    return Noise(action=Box(-1, 1, (2,)))


ENVS = {"sac": continuous, "td3": continuous, "dqn": Noise}


def normal(call):
    """The standard normal numbers that a compiled loss has drawn, in order."""
    return Normal(0, 1).icdf(call.inputs[NOISE]).split(2, 1)


def squashed(network, observations, noise):
    mean, extras = network(observations)
    drawn = mean + extras["log_std"].exp() * noise
    policy = TransformedDistribution(Normal(mean, extras["log_std"].exp()), TanhTransform())
    return drawn.tanh(), policy.log_prob(drawn.tanh()).sum(1)


def lower(critics, observations, actions):
    return torch.minimum(*(critic(observations, actions)[:, 0] for critic in critics))


def critics_loss(own, batch, future):
    targets = (batch.rewards + batch.discount * ~batch.terminated * future).detach()
    errors = (critic(batch.observations, batch.actions)[:, 0] - targets for critic in own.critics)
    return sum(0.5 * error.square().mean() for error in errors)


def sac(own, batch, call):
    later, now = normal(call)
    alpha = own.log_temperature.exp().item()
    actions, log_prob = squashed(own.network, batch.next_observations, later)
    future = lower(own.target_critics, batch.next_observations, actions) - alpha * log_prob
    actions, log_prob = squashed(own.network, batch.observations, now)
    actor_loss = (alpha * log_prob - lower(own.critics, batch.observations, actions)).mean()
    return [
        (critics_loss(own, batch, future), [*own.critics.parameters()]),
        (actor_loss, [*own.network.parameters()]),
        (-own.log_temperature * (log_prob.mean().item() - 2), [own.log_temperature]),
    ]


def td3(own, batch, call):
    if call.name == "actor_loss":
        actions = own.network(batch.observations).tanh()
        return [(-own.critics[0](batch.observations, actions).mean(), [*own.network.parameters()])]
    noise = (0.2 * normal(call)[0]).clamp(-0.5, 0.5)
    actions = (own.target_actor(batch.next_observations).tanh() + noise).clamp(-1, 1)
    future = lower(own.target_critics, batch.next_observations, actions)
    return [(critics_loss(own, batch, future), [*own.critics.parameters()])]


def dqn(own, batch, call):
    rows, best = torch.arange(len(batch)), own.network(batch.next_observations).argmax(1)
    future = own.target(batch.next_observations)[rows, best] * ~batch.terminated
    q = own.network(batch.observations)[rows, batch.actions[:, 0]]
    loss = nn.functional.smooth_l1_loss(q, (batch.rewards + batch.discount * future).detach())
    return [(loss, [*own.network.parameters()])]


@pytest.mark.parametrize("paper", [sac, td3, dqn])
def test_the_gradients_are_the_papers(paper, monkeypatch):
    config = load_config("general").updated(QUICK | SMALL | {"algo.name": paper.__name__})
    player = trial._player(preflight.check(config.using(ENVS[paper.__name__])), torch.device("cpu"))
    names, contexts, run, advance = [], {}, Call.run, LearnerSteps._advance

    def apart(steps, context, learn):
        """A target network that equalled its source would hide a mix-up of the two."""
        for own in player.learners[context.network.member].learner.parameters():
            own.data += 0 if own.requires_grad else 0.1 * torch.randn_like(own)
        contexts[context.network.member] = context
        return advance(steps, context, learn)

    def compared(call, allowed):
        found, member = run(call, allowed), player.learners[call.network.member]
        true, batch = {}, contexts[call.network.member].latest
        for loss, parameters in paper(member.learner, batch, call):
            true.update(zip(parameters, torch.autograd.grad(loss, parameters), strict=True))
        weights = member.network.parameters.values()
        true_row = torch.cat([true.get(own, torch.zeros_like(own)).flatten() for own in weights])
        # The first may be the deviation that Forge adds for a Box, which these do not use.
        assert found.reached[1:] == tuple(own in true for own in weights)[1:]
        torch.testing.assert_close(torch.from_numpy(found.gradient), true_row, rtol=2e-3, atol=2e-5)
        names.append(call.name)
        return found

    monkeypatch.setattr(LearnerSteps, "_advance", apart)
    monkeypatch.setattr(Call, "run", compared)
    trial._gradients(player)
    assert set(names) >= ({"critic_loss", "actor_loss"} if paper is td3 else {"loss"})


@pytest.mark.parametrize("algo", ENVS)
def test_many_steps_at_once_give_the_same_run(tmp_path, monkeypatch, caplog, algo):
    ours = train_toy(tmp_path / "at once", ENVS[algo], 4, SMALL, algo=algo)
    assert "plain torch" not in caplog.text and ours.updates["q"].notna().sum() >= 3
    step_by_step(monkeypatch)
    assert_same_runs(ours, train_toy(tmp_path / "one by one", ENVS[algo], 4, SMALL, algo=algo))


def test_a_target_network_follows_by_tau(tmp_path):
    settings = SMALL | {"NPOP": 1, "own.replay_ratio": 1 / 16, "own.tau": 0.25, "own.warm_up": 0}
    first, last = (
        torch.load(train_toy(tmp_path / str(n), Noise, n, settings, algo="dqn").path / "models.pth")
        for n in (0, 1)
    )
    assert last["opt"]["state"]["step"].max() == 1
    target = last["state"]["learner.target.layers.4.bias"][0]
    before, after = first["params"][0, -3:], last["params"][0, -3:]
    assert not torch.equal(before, after)
    torch.testing.assert_close(target, 0.75 * before + 0.25 * after)


@pytest.mark.parametrize(("algo", "space"), [("sac", Discrete(2)), ("dqn", Box(-1, 1, (1,)))])
def test_actions_that_do_not_suit_are_refused(tmp_path, algo, space):
    with pytest.raises(InputError, match=f"{algo.upper()} needs"):
        train_toy(tmp_path / "run", lambda: Noise(action=space), algo=algo)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("algo", ["sac", "td3", "cem-rl"])
def test_actions_without_bounds_are_refused(tmp_path, algo):
    half_open = Box(np.float32([-1, 0]), np.float32([1, np.inf]))
    with pytest.raises(InputError, match="needs both bounds"):
        train_toy(tmp_path / "run", lambda: Noise(action=half_open), algo=algo)
    assert not (tmp_path / "run").exists()


def test_dqn_obeys_masks_when_it_explores_and_in_its_targets(tmp_path):
    run = train_toy(tmp_path, toy.Single, 4, SMALL | {"env.kwargs.masks": True}, algo="dqn")
    assert not run.lives.info_forbidden.any() and run.updates["loss"].iloc[-1] < 100


class Linear(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.own = nn.Linear(observation_space.shape[0], action_space.shape[0])

    def forward(self, observation):
        return self.own(observation)


class Bilinear(Linear):
    def forward(self, observation, actions):
        return (self.own(observation) * actions).sum(1)


class WithOwnCritics(SAC):
    Critic = Bilinear


def test_an_actor_and_critics_of_ones_own(tmp_path):
    code = {"algo": WithOwnCritics, "network": Linear}
    run = train_toy(tmp_path, continuous, 3, SMALL, **code)
    names = torch.load(run.path / "models.pth")["about"]["parameters"]
    assert {"network.own.weight", "learner.critics.1.own.weight"} <= names.keys()
    policy = forge.load_policy(run, greedy=True, **code)
    exported = copy.deepcopy(forge.export(run, **code))
    seen = torch.rand(3)
    assert policy(seen.numpy()) == pytest.approx(exported(seen[None])[0].numpy(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "steps", "score"), [("pendulum-sac", 8_000, -300), ("cartpole-dqn", 20_000, 120)]
)
def test_the_recipes_learn(tmp_path, recipe, steps, score):
    run = forge.train(recipe, run=tmp_path, steps=steps, seed=7, progress=False)
    assert forge.evaluate(run, greedy=True, episodes=20)["score"] > score
