import dataclasses

import numpy as np
import pytest

import forge
from forge import InputError, embyr
from forge.blade import palette
from tests.embyr.logs import AWKWARD_NAMES, level_run, words, write_log
from tests.helpers import ROOT, train_small

OF_A_LOG = [embyr.plot_learning, embyr.plot_survival, embyr.plot_causes, embyr.plot_comparison]
OF_A_SURVEY = [
    *(embyr.plot_exploration, embyr.plot_niches, embyr.plot_values),
    *(embyr.plot_neighbour_values, embyr.plot_attacks),
]
# Machado, Oliveira and Fernandes's matrices for linear RGB, at full severity.
VISIONS = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def as_lab(colours, vision):
    rgb = palette.as_bytes(colours) / 255
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    xyz = (linear @ np.transpose(VISIONS[vision])).clip(0, 1) @ to_xyz.T
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


@pytest.mark.parametrize("vision", VISIONS)
def test_colours_stand_apart_in_every_kind_of_vision(vision):
    lab = as_lab(palette.MEMBERS + palette.MATERIALS, vision)
    apart = np.linalg.norm(lab[:, None] - lab, axis=2) + np.diag([np.inf] * len(lab))
    assert apart[: len(palette.MEMBERS)].min() > 16 and apart.min() > 13


@pytest.mark.parametrize("plot", [*OF_A_LOG, embyr.plot_family_tree, *OF_A_SURVEY])
def test_a_figure_has_a_title_labelled_axes_and_a_key(plot, surveyed):
    figure = plot(surveyed if plot in OF_A_SURVEY else ROOT / "tests" / "fixtures" / "run-v1")
    assert figure.get_suptitle() and figure.axes[0].get_xlabel() and figure.axes[0].get_ylabel()
    assert any(axes.get_legend() or axes.get_label() == "<colorbar>" for axes in figure.axes)


def test_lines_are_the_tables_in_the_members_colours(unbroken):
    curves = embyr.plot_learning(unbroken).axes[0].lines
    assert curves[3].get_ydata().tolist() == embyr.learning_curve(unbroken).score_2.tolist()
    steps = embyr.plot_survival(unbroken).axes[0].lines
    assert list(steps[3].get_ydata()) == [1, *embyr.survival_curve(unbroken, member=2).surviving]
    assert curves[3].get_color() == steps[3].get_color() == palette.MEMBERS[2]


def test_maps_are_the_chosen_members_and_check_the_choice(surveyed):
    shown = embyr.plot_values(surveyed, member=1).axes[1].images[1].get_array()
    np.testing.assert_array_equal(shown.filled(np.nan), surveyed.values[1])
    with pytest.raises(InputError, match="member must be from 0 to 2"):
        embyr.plot_attacks(surveyed, member=3)
    with pytest.raises(InputError, match="world must be from 0 to 2"):
        embyr.plot_niches(surveyed, world=-1)


def test_with_nothing_to_draw_a_figure_says_why(tmp_path, unbroken, surveyed):
    empty, unplayed = train_small(tmp_path, 0), forge.survey(unbroken, ticks=1, worlds=1)
    assert all("yet" in plot(empty).missing for plot in OF_A_LOG)
    assert all(plot(unplayed).missing for plot in OF_A_SURVEY)
    assert embyr.learning_curve(empty).empty and embyr.survival_curve(empty).empty
    assert embyr.causes_of_death(empty).empty and embyr.compare_runs(empty).empty
    peaceful = dataclasses.replace(surveyed, attacks=None, sightings=None)
    assert words(embyr.plot_attacks(peaceful)) == ["There is no combat in this world."]


def test_a_single_update_is_a_visible_point(tmp_path):
    runs = [level_run(tmp_path / str(n), 10 * n, seed=n, updates=1) for n in (1, 2)]
    for figure, score in ((embyr.plot_learning(runs[0]), 10), (embyr.plot_comparison(runs), 15)):
        line = figure.axes[0].lines[0]
        assert line.get_marker() == "o" and line.get_ydata().tolist() == [score]


def test_names_stay_as_they_are(tmp_path):
    runs = [level_run(tmp_path / name, 10, NPOP=n) for n, name in enumerate(AWKWARD_NAMES)]
    assert set(AWKWARD_NAMES) <= set(words(embyr.plot_comparison(runs)))
    entries = [
        {"name": name, "score": score, "interval": [score - 1, score + 1], "rating": 25}
        for score, name in enumerate(["_a", "$x^$"])
    ]
    figure = embyr.plot_tournament({"entries": entries, "head_to_head": [[0.5, 0.1], [0.9, 0.5]]})
    assert {"1. $x^$\nrating 25.0", "2. _a\nrating 25.0"} <= set(words(figure))
    assert figure.axes[1].images[0].get_array()[0, 1] == 0.9


def test_hundreds_of_members_keep_the_legend_short(tmp_path):
    lives = {"member": np.arange(600) % 300, "lifetime": np.arange(600), "cause": [0, 1] * 300}
    run = write_log(tmp_path, [lives | {"steps": np.arange(300) + 1}] * 2)
    for plot in OF_A_LOG:
        legends = [axes.get_legend() for axes in plot(run).axes if axes.get_legend()]
        assert 1 <= len(legends[0].get_texts()) <= 3


def test_a_large_tree_holds_just_the_ancestors_of_todays_members(tmp_path):
    run = train_small(tmp_path, 8, recipe="forage-ga", NPOP=48)
    ancestors = {own for member in range(48) for own in run.ancestors(member).id}
    paths = [
        p for own in embyr.plot_family_tree(run).axes[0].collections for p in own.get_segments()
    ]
    assert len(paths) == len(ancestors) < len(run.lineage)
    assert set(range(48)) <= {path[-1, 1] for path in paths if path[-1, 0] == 8}
