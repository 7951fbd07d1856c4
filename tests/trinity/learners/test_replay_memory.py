"""What a replay memory stores, and how checkpoints keep it."""

import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import forge
from forge import InputError
from forge.ethyr.torch.save import blocks
from forge.ethyr.torch.save.blocks import Ring
from forge.trinity import Learner, ReplayMemory
from tests.helpers import assert_same_run, resume
from tests.toys import Noise, train_toy
from tests.trinity.learners.test_own_loss import RAW, Counter

DQN = {"own.warm_up": 8, "own.batch_size": 4, "own.memory_size": 60, "checkpoint.seconds": 0}
TWO_WORKERS = {"run.workers": 2, "run.backend": "inline"}


class Endless(Noise):
    def step(self, action):
        return self.look(), 0.0, False, False, {}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 400)


@pytest.mark.usefixtures("small_blocks")
def test_a_ring_keeps_its_rows_as_it_wraps_grows_and_is_restored():
    rng, ring = np.random.default_rng(0), Ring(120)
    for turn in range(60):
        rows = ring.added + np.arange(rng.integers(1, 90))
        ring.append({"number": rows, "twice": np.stack([rows, rows], 1).astype(np.int16)})
        ring.first = max(ring.first, ring.added - (100 if turn < 30 else 400))
        if turn % 7 == 0:
            state, ring = ring.state_dict(), Ring(120)
            ring.load_state_dict(state)
        numbers = np.arange(ring.first, ring.added)
        assert (ring.take(numbers)["number"] == numbers).all()
        assert (ring.take(numbers)["twice"] == numbers[:, None]).all()
    assert len(numbers) == 400 and len(ring.columns["number"]) < 900


def test_a_sample_never_joins_two_lives_and_each_observation_is_stored_once(tmp_path):
    found = []

    class Checked(Learner):
        def setup(self):
            self.memory = ReplayMemory(100, n_step=2)

        def learn(self, rollout):
            self.memory.add(rollout)
            batch, memory = self.memory.sample(500), self.memory
            stored = memory._seen.added / memory._steps.added
            found[:] = batch.observations, batch.next_observations, batch.terminated, stored
            yield rollout.outputs.value.mean()

    train_toy(tmp_path, Counter, 6, RAW | {"NPOP": 1, "algo.horizon": 20}, algo=Checked)
    (life, age), (later_life, later_age), terminated, stored = found[0].T, found[1].T, *found[2:]
    assert torch.equal(life, later_life)
    assert set((later_age - age)[~terminated].tolist()) == {1, 2}
    # Even lives are cut by a time limit, so their last observation is there to bootstrap from.
    assert not terminated[life % 2 == 0].any() and terminated[life % 2 == 1].any()
    assert ((later_age == 2 + life % 3) & (life % 2 == 0)).any()
    assert stored < 1.3  # A sixth of the steps end a life by truncation.


def test_observations_keep_their_own_type(tmp_path):
    def small_numbers():
        return Noise(Box(0, 9, (5,), np.uint8))

    run = train_toy(tmp_path, small_numbers, 2, DQN, algo="dqn")
    saved = [torch.load(path)["columns"] for path in run.path.glob("memory/*.pth")]
    assert any(own.shape[1:] == (5,) for columns in saved for own in columns.values())
    assert {own.dtype for columns in saved for own in columns.values()} <= {torch.uint8, torch.bool}


def test_a_shared_memory_has_every_members_steps_and_resumes(tmp_path):
    class Sharing(Learner):
        def setup(self):
            self.memory = ReplayMemory(200, shared=True)

        def learn(self, rollout):
            rollout.owner = torch.full((len(rollout),), float(rollout.member))
            self.memory.add(rollout)
            batch = self.memory.sample(400)
            yield batch.outputs.value.mean(), {"owner": batch.owner, "held": len(self.memory)}

    whole = train_toy(tmp_path / "whole", Noise, 4, algo=Sharing)
    assert whole.updates.held_1.tolist() == whole.updates.agent_steps.tolist()
    assert whole.updates[["owner_0", "owner_1"]].iloc[-1].between(0.3, 0.7).all()
    broken = train_toy(tmp_path / "broken", Noise, 2, algo=Sharing)
    assert_same_run(resume(broken, updates=4, env=Noise, algo=Sharing), whole)


@pytest.mark.usefixtures("small_blocks")
def test_checkpoints_write_only_what_is_new_and_the_folder_stays_small(tmp_path, monkeypatch):
    written, write = [], blocks.checkpoint.write

    def noting(path, contents):
        written.extend(len(own) for own in contents.get("columns", {}).values() if own.shape[1] > 9)
        write(path, contents)

    monkeypatch.setattr(blocks.checkpoint, "write", noting)
    settings = DQN | {"NPOP": 1, "checkpoint.every": 1}
    whole = train_toy(tmp_path / "whole", Noise, 12, settings, algo="dqn")
    steps = whole.updates.agent_steps.iloc[-1]
    assert steps <= sum(written) < 1.3 * steps
    kept = (torch.load(path)["columns"] for path in whole.path.glob("memory/*.pth"))
    assert 60 <= sum(len(own.get("records", ())) for own in kept) < 70
    broken = train_toy(tmp_path / "broken", Noise, 5, settings, algo="dqn")
    assert_same_run(resume(broken, updates=12, env=Noise), whole)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("lost", [slice(None), slice(0, None, 3), slice(1, None, 4)])
def test_a_run_goes_on_without_lost_blocks_and_says_so(tmp_path, lost):
    run = train_toy(tmp_path, Noise, 4, DQN, algo="dqn")
    for path in sorted(run.path.glob("memory/*.pth"))[lost]:
        path.write_bytes(b"damaged")
    run = resume(run, updates=6, env=Noise)
    assert "replay memory is lost" in " ".join(run.events.message)
    assert len(resume(run, updates=7, env=Noise).events) == len(run.events)


def test_a_resume_with_fewer_workers_says_that_it_drops_their_memories(tmp_path):
    run = train_toy(tmp_path, Noise, 2, DQN | TWO_WORKERS, algo="dqn")
    run = resume(run, updates=3, env=Noise, settings={"run.workers": 1})
    run = resume(run, updates=4, env=Noise, settings={"run.workers": 2})
    fewer, more = run.events.query("kind == 'inexact'").message
    assert "memories of the workers" in fewer and "memories" not in more


def steps_held(run):
    """`[workers, members]`: how many steps each memory holds."""

    def count(saved):
        return saved["steps"]["added"] - saved["steps"]["first"] if saved else 0

    workers = torch.load(run.path / "models.pth")["extra"]["runner"]["workers"]
    members = (worker["learners"]["members"] for worker in workers)
    return np.array([[count(own.get("memory")) for own in row] for row in members])


@pytest.mark.parametrize("worlds", [2, 4])
def test_a_member_counts_and_keeps_its_steps_on_however_many_workers_it_plays(tmp_path, worlds):
    settings = DQN | TWO_WORKERS | {"run.worlds": worlds, "own.memory_size": 20}
    run = train_toy(tmp_path, Endless, 4, settings, algo="dqn")
    played = torch.load(run.path / "models.pth")["state"]["learner.played"]
    assert (played == run.updates.agent_steps.iloc[-1] / 2).all()
    assert steps_held(run).sum(0).tolist() == [20, 20]


def test_a_copy_of_a_member_on_another_worker_keeps_its_own_memory(tmp_path):
    settings = DQN | TWO_WORKERS | {"run.worlds": 2, "pbt.learner": "dqn", "pbt.interval": 1}
    run = train_toy(tmp_path, Noise, 6, settings, algo="pbt")
    held = steps_held(run)
    assert len(run.lineage) > 3 and held.trace() == held.sum() == run.updates.agent_steps.iloc[-1]


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1)])
def test_a_resume_may_change_n_step_and_keeps_the_old_steps(tmp_path, monkeypatch, before, after):
    run = train_toy(tmp_path, Noise, 2, DQN | {"NPOP": 1, "own.n_step": before}, algo="dqn")
    drawn, sample = [], ReplayMemory.sample

    def noting(memory, size):
        drawn.append(sample(memory, 2000).discount)
        return sample(memory, size)

    monkeypatch.setattr(ReplayMemory, "sample", noting)
    run = resume(run, updates=3, env=Noise, settings={"own.n_step": after})
    assert drawn[-1].unique().tolist() == pytest.approx([0.99**3, 0.99**2, 0.99])
    assert steps_held(run).item() == 60


def test_n_step_may_rise_after_the_memory_was_deleted(tmp_path):
    run = train_toy(tmp_path, Endless, 2, DQN | {"NPOP": 1, "own.n_step": 1}, algo="dqn")
    shutil.rmtree(run.path / "memory")
    run = resume(run, updates=3, env=Endless, settings={"own.n_step": 3})
    assert steps_held(run).item() == 4 * 7


def test_playing_and_starting_from_a_run_need_no_memory(tmp_path):
    run = train_toy(tmp_path / "run", Noise, 2, DQN, algo="dqn")
    shutil.rmtree(run.path / "memory")
    assert np.isfinite(forge.evaluate(run, env=Noise, episodes=2)["score"])
    assert forge.export(run)(torch.zeros(1, 3)).shape == (1,)
    later = train_toy(tmp_path / "later", Noise, 1, DQN, algo="dqn", weights=run.path)
    assert later.updates["q"].notna().all()


def test_a_memory_that_cannot_fit_is_refused_with_an_estimate(tmp_path):
    class Large(gymnasium.Env):
        observation_space, action_space = Box(-1, 1, (1000,)), Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(1000, np.float32), {}

        def step(self, action):
            return np.zeros(1000, np.float32), 0.0, True, False, {}

    with pytest.raises(InputError, match=r"for each of 2 members.* about 8,\d+\.\d GiB"):
        train_toy(tmp_path / "run", Large, 1, {"own.memory_size": 10**9}, algo="dqn")
    assert not (tmp_path / "run").exists()
