"""The table: every feature with its effect, and the pairs that cannot work, with their reasons.

To add a feature, add one `Feature` here. It is then tried with every other. In the short
functions, `r` is a `Result` and `t` is a `Trial`.
"""

import runpy

import numpy as np
import torch

import forge
from forge.trinity import Trinity
from tests.helpers import ROOT
from tests.pairs import compiled_toy, own_code, toy
from tests.pairs.covering import Refusal, Table
from tests.pairs.trial import STOP, UPDATES, Feature, populations

PQN = runpy.run_path(str(ROOT / "experiments" / "ideas" / "pqn.py"), run_name="pqn")["PQN"]

# Learners, and the algorithms that hold one.


def learner(name, effect, algo=None, axes=(), needs=()):
    def settings(trial):
        own = {"algo.epochs": 1} if name in ("ppo", "pqn") else {}
        own |= SHORT_WARM_UP if name in OFF_POLICY else {}
        holder = trial.on_axis("algorithm").name
        return own | ({} if holder == "alone" else {f"{HOLDERS[holder]}.learner": algo or name})

    def options(trial):
        return {"algo": algo or name} if trial.has("alone") else {}

    return Feature(
        name,
        lambda r: r.moved() and effect(r),
        settings,
        options,
        axes=("learner", *axes),
        needs=needs,
    )


OFF_POLICY = ["sac", "td3", "dqn"]
SHORT_WARM_UP = {"own.warm_up": 1, "own.batch_size": 8, "own.replay_ratio": 0.5}
HOLDERS = {"pbt": "pbt", "selection": "selection", "league": "league"}
HOLDERS["learning-elites"] = "map_elites"
ARCHIVE = {"archive.measures": ["lifetime"], "archive.high": [8], "archive.cells": [16]}


def holder(name, effect, settings, algo=None):
    """An algorithm that holds a learner. A learner that has none is `alone`."""
    return Feature(name, effect, settings, {"algo": algo or name}, axes=("algorithm",))


def bred(result):
    return result.lineage.query("origin in ('copy', 'mutation') and parent >= 0")


def took_several_steps_an_update(result):
    return result.middle["opt"]["state"]["step"].max() > result.updates.grad_norm[:STOP].count()


def replayed(result):
    """Its target has followed the network, and its memory is in the checkpoint."""
    before, after = (result.state("learner.target", update) for update in (0, STOP))
    moved = len(before) != len(after) or not all(map(torch.equal, before, after))
    if result.has("cem-rl") or (result.has("td3") and result.has("learning-elites")):
        # The search keeps the target networks, and no member has its own.
        moved = not result.state("target_critics") and len(result.logged("actor_loss"))
    return moved and "added" in str(result.last["extra"]["runner"]["workers"])


LEARNERS = [
    learner("ppo", took_several_steps_an_update),
    # One step on a rollout meets only the policy that played it.
    learner("pg", lambda r: r.logged("approx_kl").abs().min() < 2e-8),
    # Its Q-values take the place of a critic.
    learner("pqn", lambda r: len(r.logged("q")) and r.logged("approx_kl").empty, PQN, ["critic"]),
    learner("replay", replayed, own_code.Replaying),
    learner("sac", replayed, axes=["critic"], needs=("box-actions",)),
    learner("td3", replayed, axes=["critic"], needs=("box-actions",)),
    learner("dqn", replayed, axes=["critic"]),
]
ALGORITHMS = [
    Feature("alone", lambda r: bred(r).empty, axes=("algorithm",)),
    holder("pbt", lambda r: len(bred(r)) and r.lineage.lr.nunique() > 4, {"pbt.interval": 2}),
    holder(
        "selection",
        lambda r: (bred(r).sigma > 0).any(),
        {"selection.extinction": 0.8, "selection.grace": 16},
    ),
    holder(
        "league",
        lambda r: r.league.games.sum() > 0 and r.league.opponent.str.contains("update").any(),
        lambda t: {"opponents.interval": 2} | ({"league.match_ticks": 8} if t.has(*BIRTHS) else {}),
    ),
    holder(
        "learning-elites",
        lambda r: len(r.archive) and 0 < len(r.logged("grad_norm")) < UPDATES,
        ARCHIVE | {"map_elites.learning_updates": 3},
        algo="map-elites",
    ),
]

# Searches, which need no learner.


def search(name, effect, settings=None, algo=None):
    options, axes = {"algo": algo or name}, ("algorithm", "learner")
    return Feature(name, lambda r: r.moved() and effect(r), settings or {}, options, axes=axes)


def has_one_centre(result):
    rows = result.middle["params"]
    return bool((rows == rows[0]).all()) and result.updates.diversity.iloc[0] > 0


def kept_state(result, algorithm):
    return algorithm in result.last["extra"]["runner"]["algorithm"]


def grew(result):
    return result.logged("most_nodes").max() > 0 and kept_state(result, "NEAT")


SEARCHES = [
    search("es", lambda r: has_one_centre(r) and r.logged("es_seed").nunique() == UPDATES),
    search("cmaes", lambda r: has_one_centre(r) and r.logged("sigma").nunique() > 1),
    search("pgpe", lambda r: has_one_centre(r) and kept_state(r, "PGPE")),
    search("ars", lambda r: has_one_centre(r) and kept_state(r, "AugmentedRandomSearch")),
    search("ga", lambda r: (bred(r).sigma > 0).any()),
    search("neat", grew, {"neat.add_node": 1.0, "neat.add_connection": 8}),
    search("map-elites", lambda r: len(r.archive) and kept_state(r, "MapElites"), ARCHIVE),
    search("cma-mae", lambda r: len(r.archive) and len(r.logged("restarts")), ARCHIVE),
    search("novelty", lambda r: len(r.logged("novelty")) and (bred(r).sigma > 0).any(), ARCHIVE),
    search(
        "nsga2",
        lambda r: len(r.front) and r.logged("hypervolume").max() > 0,
        {"nsga2.objectives": ["lifetime", "reward"], "nsga2.remeasure": 2},
    ),
    search(
        "own-search", lambda r: r.logged("generations").max() >= 3, algo=own_code.FollowTheFittest
    ),
]
CEM_RL = Feature(
    "cem-rl",
    lambda r: r.moved() and has_one_centre(r) and replayed(r),
    SHORT_WARM_UP,
    {"algo": "cem-rl"},
    axes=("algorithm", "learner", "critic"),
    needs=("box-actions",),
)

# Environments, and their actions.

TOY = {"gymnasium": toy.Single, "vector": toy.vector, "parallel": toy.Parallel}
TOY |= {"turn-based": toy.TurnBased, "forge-env": toy.World}
TOY |= {"compiled": compiled_toy.Episodes, "compiled-births": compiled_toy.Births}
BY_SEATS = ("forge-env", "compiled", "compiled-births")
SINGLE, SURVIVAL = ("gymnasium", "vector"), ("survival", "variant")
BIRTHS = ("forge-env", "compiled-births", *SURVIVAL)
SHORT_LIVES = {"size": 16, "border": 2, "view": 3, "agents": 12, "agents_seen": 2, "combat": True}
SHORT_LIVES |= {"health": 2, "food": 2, "water": 2, "food_gain": 1, "water_gain": 1}
SHORT_LIVES |= {"ranged_range": 1, "mage_range": 1}


def form(name):
    def effect(result):
        return len(result.lives) and (result.lives.info_form == list(TOY).index(name)).all()

    return Feature(name, effect, options={"env": TOY[name]}, axes=("environment",))


def survival(name, effect, env):
    """Its actions and masks are part of its rules. `ANN` has its own kernels at a width of 32."""

    def settings(trial):
        ann = not trial.has("pqn", "neat", *OFF_POLICY) and not any(
            feature.network for feature in trial.features
        )
        return {"world": SHORT_LIVES} | ({"network.hidden": 32} if ann else {})

    axes = ("environment", "actions", "masks", *(["stats"] if name == "survival" else []))
    return Feature(name, effect, settings, {"env": env}, axes=axes)


def actions(name, numbers):
    def effect(result):
        return result.lives.info_numbers.max() == numbers

    return Feature(f"{name}-actions", effect, {"env.kwargs.actions": name}, axes=("actions",))


def species(trial):
    seats = {"env.kwargs.species": toy.TEAMS} if trial.has(*BY_SEATS) else {}
    return {"env.assign": "species", **seats}


def is_one_team(result):
    if result.has(*BY_SEATS):
        return (result.lives.info_team == toy.TEAMS.index(result.path.name)).all()
    return result.lives.agent.astype(str).str.startswith(result.path.name).all()


ENVIRONMENTS = [
    *map(form, TOY),
    survival("survival", lambda r: (r.lives.cause == "starvation").any(), "survival"),
    survival("variant", lambda r: (r.lives.wrinkles > 0).any(), toy.ageing),
    actions("box", 2),
    actions("nested", 1),
    Feature(
        "masks",
        lambda r: not r.lives.info_forbidden.any(),
        {"env.kwargs.masks": True},
        axes=("masks",),
    ),
    Feature(
        "stats",
        lambda r: r.logged("stock").tolist() == [toy.STOCK] * UPDATES,
        lambda t: {} if t.has("variant") else {"env.kwargs.stats": True},
        axes=("stats",),
    ),
    Feature("species", is_one_team, species),
]

# Networks and losses.


def from_another_run(trial):
    """`weights=` is an untrained run with another seed."""
    if not (source := trial.folder / "source").exists():
        arguments = trial.arguments(without="weights") | {"seed": 1, "backend": "inline"}
        forge.train("general", run=source, updates=0, **arguments)
    return {"weights": source}


def began_as_the_source(result):
    source = populations(forge.load_run(result.trial.folder / "source"))
    rows = [torch.load(run.path / "models.pth", weights_only=True)["params"] for run in source]
    return any(torch.equal(own, result.first["params"]) for own in rows)


def kept_the_frozen_layer(result):
    tensors = result.exported()
    kept = [tensors[name] for name in tensors if name.endswith("network.pretrained")]
    return len(kept) == 1 and torch.equal(kept[0], own_code.PRETRAINED)


def own_memory(trial):
    """`network.recurrent` is for the default network. Any other has a memory of its own."""
    own = any(isinstance(feature.network, type) for feature in trial.features)
    own |= trial.has("pqn", "cem-rl", *OFF_POLICY)
    return own_code.WithMemory if own else None


def network_has_its_settings(result):
    built = result.last["about"]["parameters"]["network.gain"] == [own_code.WIDTH]
    return built and [values.max() for values in result.state("^network.*lean")] == [0.5]


def evolved(result):
    """Each member's loss had that member's own value, and a copy got a new one."""
    founders, values = result.lineage.query("update == 0"), result.lineage["own.evolved"]
    seen = result.updates.filter(regex=r"^evolved_\d").iloc[0].to_numpy()
    played = ~np.isnan(seen)
    mutated = values.nunique() > len(founders)
    return mutated and np.allclose(seen[played], founders["own.evolved"][played])


def has_delays(result):
    return any(forge.load_genome(result.run, member).delayed.any() for member in range(4))


NETWORKS = [
    Feature("own-network", lambda r: r.moved("own_encoder"), network=own_code.Network),
    # These weights multiply the state, so they get a gradient only if it is carried over.
    Feature(
        "recurrent",
        lambda r: has_delays(r) if r.has("neat") else r.moved("memory.state.weight"),
        lambda t: {"algo.sequence": 4} | ({} if own_memory(t) else {"network.recurrent": True}),
        network=own_memory,
    ),
    Feature(
        "central-critic",
        lambda r: r.moved("^critic"),
        {"network.central_critic": True},
        axes=("critic",),
    ),
    Feature("frozen", kept_the_frozen_layer, network=own_code.WithFrozenLayer),
    Feature("weights", began_as_the_source, options=from_another_run),
    Feature(
        "own-loss",
        lambda r: r.logged("grad_clipped").min() > 0 and r.logged("loss").abs().max() > 10,
        loss=own_code.WithSteepTerm,
    ),
    Feature(
        "bonus",
        lambda r: np.allclose(r.logged("bonus"), 7) and r.logged("learned_reward").min() > 3,
        loss=own_code.WithBonus,
    ),
    Feature(
        "loss-state",
        lambda r: r.logged("batches").iloc[-1] > r.logged("batches").iloc[0] + 1,
        loss=own_code.WithState,
    ),
    Feature(
        "member-state",
        lambda r: any(values.max() >= 2 for values in r.state("network.visits")),
        network=own_code.WithBuffer,
        loss=own_code.EditingTheBuffer,
    ),
    Feature(
        "network-settings",
        network_has_its_settings,
        {"own.gains": own_code.WIDTH},
        {"callbacks": [own_code.setter("own.lean", 0.5)]},
        network=own_code.WithSettings,
    ),
    Feature(
        "loss-settings",
        lambda r: np.isclose(r.logged("steered").iloc[-1], 3) and r.updates.steered[0] != 3,
        options={"callbacks": [own_code.setter("own.steered", 3.0)]},
        loss=own_code.WithWeights,
    ),
    Feature(
        "traits",
        evolved,
        {"pbt.traits": ["lr", "own.evolved"]},
        loss=own_code.WithWeights,
        needs=("pbt",),
    ),
]

# What happens around the updates.


def met_opponents(result):
    """Opponents' lives are not logged, so in the survival world they leave gaps in the births."""
    if result.has(*SURVIVAL):
        births = result.lives.query("world == 0").birth
        played = births.nunique() < 0.8 * (births.max() - births.min())
    else:
        # A run with staleness has no inline twin, so its scripts play in other processes.
        played = toy.script_calls["rival"] > 0 or result.has("staleness")
    pools = [saved["extra"]["runner"]["pool"] for saved in (result.first, result.last)]
    return played and str(pools[0]) != str(pools[1])


def opponents(trial):
    script = "forager" if trial.has(*SURVIVAL) else "rival"
    return {"opponents.share": 0.5, "opponents.scripted": [script], "opponents.interval": 2}


def evaluation(trial):
    scripts = [] if trial.has(*SINGLE) else ["forager" if trial.has(*SURVIVAL) else "judge"]
    return {"evaluation": {"interval": 2, "worlds": 1, "ticks": 6, "opponents": scripts}}


def evaluated(result):
    judged = toy.script_calls["judge"] or result.has(*SINGLE, *SURVIVAL)
    return judged and result.updates.dropna(subset="evaluation")["update"].tolist() == [1, 2, 4, 6]


def curriculum(trial):
    change = ("world.death_reward", -3.0) if trial.has(*SURVIVAL) else ("env.kwargs.level", 3)
    return {"callbacks": [own_code.setter(*change)]}


def got_harder(result):
    levels = result.lives.reward.abs() if result.has(*SURVIVAL) else result.lives.info_level
    by_update = levels.groupby(result.lives["update"])
    return by_update.max().iloc[0] == 1 and by_update.min().iloc[-1] == 3


def late_worker(trial):
    sword, release = own_code.late_worker(trial.folder / "signal")
    return {"trinity": Trinity(sword=sword), "callbacks": [release]}


def rates(result):
    return result.logged("lr").to_numpy()


STEERING = [
    Feature("opponents", met_opponents, opponents),
    Feature("evaluation", evaluated, evaluation),
    Feature("archive", lambda r: len(r.archive) and r.updates.coverage.iloc[-1] > 0, ARCHIVE),
    Feature("curriculum", got_harder, options=curriculum),
    Feature(
        "callback",
        lambda r: r.logged("calls").tolist() == list(range(1, UPDATES + 1)),
        options=lambda t: {"callbacks": [own_code.Counter()]},
    ),
    Feature(
        "set-rate",
        lambda r: np.isclose(rates(r)[-1], 0.005),
        options={"callbacks": [own_code.setter("optim.lr", 0.005)]},
    ),
    Feature(
        "schedule",
        lambda r: (np.diff(rates(r)) > 0).all() and rates(r)[-1] > 0.005,
        {"schedule.lr": f"0:0.001 {UPDATES}:0.01"},
    ),
    Feature(
        "rollback",
        lambda r: r.updates.rollback.any() and "rollback" in r.events.kind.tolist(),
        {"checkpoint.rollback": True, "checkpoint.reset_tol": 3},
        {"callbacks": [own_code.make_the_best_unbeatable]},
    ),
    # Gradients are clipped at 5, so only the decay can make Adam's first moment larger.
    Feature(
        "weight-decay",
        lambda r: r.middle["opt"]["state"]["exp_avg"].abs().max() > 5,
        {"optim.weight_decay": 1000.0},
    ),
    Feature(
        "checkpoint-every",
        lambda r: {int(p.stem[-1]) for p in r.path.glob("snapshots/models-*")} == {2, 4, 6},
        {"checkpoint.every": 2},
    ),
    # A compiled environment is otherwise played in whole rollouts, by a kernel.
    Feature(
        "tick-by-tick",
        lambda r: r.lives.culled.all(),
        options=lambda t: {"trinity": Trinity(god=own_code.culling(t.has("selection")))},
        axes=("trinity",),
    ),
    Feature("workers", lambda r: r.lives.worker.nunique() == 2, {"run.workers": 2}),
    # The unbroken run is always inline, so this also holds the backends equal.
    Feature("process", lambda r: len(r.trial.processes) >= 2, {"run.backend": "process"}),
    Feature(
        "staleness",
        lambda r: r.updates.staleness.max() == 1,
        {"run.staleness": 1},
        late_worker,
        axes=("trinity",),
        needs=("workers", "process"),
        repeats=False,
    ),
]

GRADIENT_FREE = [feature.name for feature in SEARCHES]
WITHOUT_OPTIMISER = [name for name in GRADIENT_FREE if name not in ("es", "own-search")]
WITH_EPISODES = [*SINGLE, "parallel", "turn-based", "compiled"]

REFUSALS = [
    Refusal(["selection"], WITH_EPISODES, "needs a world with births", "It selects by births."),
    Refusal(
        ["opponents", "league"],
        SINGLE,
        "no place for opponents",
        "An opponent needs a seat beside the member's.",
    ),
    Refusal(["species"], SINGLE, "Species need", "One agent cannot be of two species."),
    Refusal(["species"], SURVIVAL, "Species need", "Its agents are all of one kind."),
    Refusal(
        ["pqn"],
        ["box-actions", "nested-actions"],
        "PQN needs Discrete",
        "Q-learning takes the maximum over a finite set of actions.",
    ),
    Refusal(
        ["dqn"],
        ["box-actions", "nested-actions", *SURVIVAL],
        "DQN needs one Discrete",
        "It takes the maximum over one finite set of actions.",
    ),
    Refusal(
        ["td3", "cem-rl"],
        ["own-loss", "bonus", "loss-state", "member-state", "loss-settings"],
        "follows no loss",
        "It has two losses, so one of your own could not say which it replaces.",
    ),
    Refusal(["td3"], ["traits"], "follows no loss", "The trait here is a setting of a loss."),
    Refusal(["masks"], ["box-actions"], "mask", "A range of numbers has no choices to rule out."),
    Refusal(
        ["central-critic"],
        [*SINGLE, *SURVIVAL],
        "state()",
        "These environments have no state() for the critic to read.",
    ),
    Refusal(
        ["own-loss", "bonus", "loss-state", "member-state", "loss-settings"],
        GRADIENT_FREE,
        "follows no loss",
        "A search takes no gradients.",
    ),
    Refusal(
        ["neat"],
        ["own-network", "frozen", "network-settings", "member-state"],
        "evolves its own networks",
        "A genome is the whole network.",
    ),
    Refusal(
        ["central-critic"],
        GRADIENT_FREE,
        "network.central_critic does nothing",
        "A search estimates no values.",
        only_warns=True,
    ),
    Refusal(
        ["schedule", "set-rate"],
        WITHOUT_OPTIMISER,
        "lr would do nothing",
        "These searches have no optimiser.",
    ),
    Refusal(
        ["weight-decay"],
        WITHOUT_OPTIMISER,
        "optim.weight_decay does nothing",
        "These searches have no optimiser.",
        only_warns=True,
    ),
    Refusal(["schedule", "set-rate"], ["pbt"], "lr would do nothing", "PBT evolves the rate."),
    Refusal(["set-rate"], ["schedule"], "follows a schedule", "Both would decide the rate."),
    Refusal(
        ["archive"],
        ["alone", "pbt", "selection", "league"],
        "archive.measures does nothing",
        "An elite is measured over a generation in which its weights are fixed. These have none.",
        only_warns=True,
    ),
    Refusal(
        ["curriculum"],
        ["forge-env"],
        "env.kwargs cannot change",
        "New kwargs make a new environment at a reset, and a Forge Env is never reset.",
    ),
    Refusal(
        ["staleness"],
        [*GRADIENT_FREE, "cem-rl", *HOLDERS],
        "run.staleness",
        "They compare or replace members after each update, which needs every worker's result.",
    ),
    Refusal(
        ["staleness"],
        ["species"],
        "run.staleness",
        "Species take turns at the workers, so a late worker would hold up the next one's turn.",
    ),
]

FEATURES = [*LEARNERS, *ALGORITHMS, *SEARCHES, CEM_RL, *ENVIRONMENTS, *NETWORKS, *STEERING]
TABLE = Table(FEATURES, REFUSALS)
