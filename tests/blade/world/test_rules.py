import numpy as np
import pytest

from forge import InputError
from forge.blade.env import CAUSES
from forge.blade.world import World, WorldConfig
from forge.blade.world import layout as L
from tests.blade.world.scenario import Scenario

CROSSROADS = ".....\n..~..\n.#.F.\n..L..\n....."


def only_life(scenario):
    return {name: values.item() for name, values in scenario.world.ended_lives().items()}


@pytest.mark.parametrize(
    ("move", "place"),
    [(L.STAY, (5, 5)), (L.EAST, (5, 6)), (L.SOUTH, (6, 5)), (L.WEST, (5, 4)), (L.NORTH, (4, 5))],
)
def test_moves(move, place):
    scenario = Scenario().place((5, 5))
    scenario.tick({0: (move, 0, 0)})
    assert scenario.read(0, "row", "column") == place


@pytest.mark.parametrize("move", [L.NORTH, L.WEST])
def test_water_and_stone_block(move):
    scenario = Scenario(CROSSROADS).place((2, 2))
    scenario.tick({0: (move, 0, 0)})
    assert scenario.read(0, "row", "column") == (2, 2)


@pytest.mark.parametrize("start", [(2, 2), (4, 0)], ids=["lava", "off the map"])
def test_lava_kills(start):
    scenario = Scenario(CROSSROADS).place(start)
    step = scenario.tick({0: (L.SOUTH, 0, 0)})
    assert (step.reward[0], step.terminated[0], step.alive[0]) == (-1, True, False)
    assert not step.reward[1:].any() and not step.truncated.any()
    life = only_life(scenario)
    assert (CAUSES[life["cause"]], life["lifetime"], life["reward"]) == ("lava", 1, -1)


def test_a_newborn_has_had_its_upkeep():
    assert Scenario().place((5, 5)).read(0, "health", "food", "water", "age") == (10, 31, 31, 1)


def test_forest_feeds_the_elder_once():
    scenario = Scenario(CROSSROADS).place((2, 4), (2, 4), food=10)
    scenario.tick({0: (L.WEST, 0, 0), 1: (L.WEST, 0, 1)})
    assert list(scenario.agents["food"][:2]) == [14, 9]
    assert scenario.world.tiles[0, 2, 3] == L.SCRUB


def test_water_serves_the_four_tiles_beside_it():
    scenario = Scenario(CROSSROADS).place((0, 2), (1, 1), (1, 3), (2, 2), (0, 1), water=10)
    scenario.tick()
    assert list(scenario.agents["water"][:5]) == [14, 14, 14, 14, 9]


@pytest.mark.parametrize(
    ("food", "water", "health"), [(17, 17, 6), (16, 17, 5), (17, 16, 5), (1, 9, 4), (1, 0, 3)]
)
def test_healing_and_starving(food, water, health):
    scenario = Scenario().place((5, 5), health=5, food=food, water=water)
    scenario.tick()
    assert scenario.read(0, "health") == (health,)


def test_standing_still_lives_35_ticks():
    scenario = Scenario().place((5, 5))
    for _ in range(34):
        assert scenario.tick().alive[0]
    assert scenario.world.living()["age"].tolist() == [34]
    scenario.tick()
    life = only_life(scenario)
    assert (life["birth"], life["death"], life["lifetime"]) == (1, 36, 35)
    assert CAUSES[life["cause"]] == "starvation"


def test_a_life_counts_what_it_did():
    scenario = Scenario(CROSSROADS, combat=True).place((2, 2), (0, 0))
    for order in [(L.EAST, L.MAGE, 1), (L.WEST, L.RANGED, 1), (0, L.MAGE, 1), (L.SOUTH, 0, 0)]:
        scenario.tick({0: order})
    life = only_life(scenario)
    counts = [life[name] for name in ("food", "water", "melee", "ranged", "mage", "explored")]
    assert counts == [1, 3, 0, 1, 2, 3]


@pytest.mark.parametrize(("style", "damage"), [(L.MELEE, 10), (L.RANGED, 2), (L.MAGE, 1)])
@pytest.mark.parametrize("age", [14, 15])
def test_attacks_rob_anyone_and_hurt_the_grown(style, damage, age):
    scenario = Scenario(combat=True, health=20).place((5, 5), (5, 6), food=14, water=13, age=age)
    scenario.tick({0: (0, style, 1)})
    assert scenario.read(0, "food", "water") == (13 + damage, 12 + damage)
    assert scenario.read(1, "food", "water", "damage") == (13 - damage, 12 - damage, damage)
    assert scenario.read(1, "health") == (20 - damage * (age >= 15),)


def test_attacks_do_nothing_without_combat_or_on_oneself():
    for combat, target in [(False, 1), (True, 0)]:
        scenario = Scenario(combat=combat).place((5, 5), (5, 6), age=20)
        scenario.tick({0: (0, L.MELEE, target)})
        assert list(scenario.agents["health"][:2]) == [10, 10]


def test_the_elder_strikes_first_and_the_slain_do_nothing():
    scenario = Scenario(combat=True).place((5, 5), (5, 6), age=20)
    step = scenario.tick({0: (0, L.MELEE, 1), 1: (L.EAST, L.MELEE, 0)})
    assert list(step.alive[:2]) == [True, False]
    assert scenario.read(1, "column") == (6,)
    assert CAUSES[only_life(scenario)["cause"]] == "combat"


def test_order_follows_birth_when_a_slot_is_reused():
    scenario = Scenario(combat=True).place((0, 0), (5, 6))
    scenario.tick({0: (L.NORTH, 0, 0)})
    scenario.tick(births=[(0, 5, 5)])
    scenario.agents["age"][:2] = 20
    assert list(scenario.tick({0: (0, L.MELEE, 1), 1: (0, L.MELEE, 0)}).alive[:2]) == [False, True]


def test_mage_freezes_for_three_ticks():
    scenario, columns = Scenario(combat=True).place((5, 5), (5, 6)), []
    for target in (1, 0, 0, 0):
        scenario.tick({0: (0, L.MAGE, target), 1: (L.EAST, 0, 1)})
        columns += scenario.read(1, "column")
    assert columns == [6, 6, 6, 7]


@pytest.mark.parametrize("distance", [1, 2, 3, 4])
@pytest.mark.parametrize("style", [L.MELEE, L.RANGED, L.MAGE])
def test_reach_is_judged_before_anyone_moves(style, distance):
    scenario = Scenario(combat=True).place((5, 5), (5 + distance, 5 + distance))
    in_reach = distance <= style + 1
    assert scenario.observe(0)["targets"][style, 1] == in_reach
    actions = np.zeros((128, 2), int)
    actions[0] = L.NORTH, style * 12 + 1
    scenario.world.step(actions, np.full((1, 1), -1))
    assert (scenario.agents["damage"][1] > 0) == in_reach


@pytest.mark.parametrize("regrowth", [0, 0.025, 0.5, 1])
def test_scrub_regrows_at_its_rate_everywhere(regrowth):
    scenario = Scenario("\n".join(["," * 200] * 200), regrowth=regrowth)
    for _ in range(2):
        scenario.tick()
    for half in np.split(scenario.world.tiles[0] == L.FOREST, 2):
        assert half.mean() == pytest.approx(1 - (1 - regrowth) ** 2, rel=0.1)


def test_births_cover_the_ring_and_stop_at_the_cap():
    world = World(WorldConfig(agents=4000), range(1))
    world.reset()
    step = world.step(np.zeros((4000, 2), int), np.zeros((1, 5000), int))
    places = {(int(agent["row"]), int(agent["column"])) for agent in world.state.agents[0]}
    sides = [{(edge, k), (k, edge)} for edge in (9, 70) for k in range(9, 71)]
    assert step.alive.all() and places == set().union(*sides)


def test_an_agent_sees_its_view_and_lava_beyond_the_map():
    view = Scenario(CROSSROADS).place((2, 2)).observe(0)["tiles"]
    assert view.shape == (15, 15)
    assert [view[6, 7], view[7, 6], view[7, 8], view[8, 7]] == [L.WATER, L.STONE, L.FOREST, L.LAVA]
    assert np.count_nonzero(view == L.LAVA) == 15 * 15 - 24


def test_an_agent_sees_itself_then_the_nearest():
    scenario = Scenario(combat=True).place((8, 8), (15, 1), (8, 16), (6, 9))
    scenario.tick({0: (0, L.MAGE, 3)}, births=[(0, 8, 7)])
    seen = scenario.observe(0)["agents"]
    assert seen[:4, [L.DOWN, L.RIGHT, L.KIN]].tolist() == [
        [0, 0, 1],
        [0, -1, 1],
        [-2, 1, 0],
        [7, -7, 0],
    ]
    assert seen[2].tolist() == [1, 2, 10, 29, 29, 6, 9, -2, 1, 1, 2, 0]
    assert not seen[4:].any()


@pytest.mark.parametrize(
    "actions",
    [np.full((128, 2), 5), np.full((128, 2), -1), np.zeros((128, 2)), np.zeros((3, 2), int)],
)
def test_bad_actions_are_refused(actions):
    with pytest.raises(InputError, match="actions"):
        Scenario().world.step(actions, np.zeros((1, 1), int))


def test_a_birth_off_the_map_is_refused():
    with pytest.raises(InputError, match="births"):
        Scenario().tick(births=[(0, 20, 3)])
