"""Whether the settings that a sweep varies, or was given, have an effect in any of its runs."""

from collections.abc import Collection, Sequence

from forge.blade.lib.sweep_files import spelled
from forge.core.errors import InputError
from forge.core.own_settings import OWN
from forge.trinity.algorithms import find, with_own_settings
from forge.trinity.config import Config
from forge.trinity.runs import unread
from forge.trinity.runs.plan import adapted, unread_among
from forge.trinity.species.populations import populations
from forge.trinity.sweeps.grid import Point
from forge.trinity.task import Task
from forge.trinity.trinity import Trinity


def checked(points: Sequence[Point], varied: Sequence[str], trinity: Trinity) -> list[Point]:
    """Refuse to vary a setting that no run reads, and warn once of other unread settings."""
    first, points = points[0].config, _own_where_declared(points)
    # The sweep's report plays against these opponents, even if no run does.
    given = [name for name in unread.asked_for(first) if not name.endswith("evaluation.opponents")]
    reasons: dict[str, list[str]] = {name: [] for name in [*varied, *given]}
    for point in points:
        if reasons and point.config.run.seed == first.run.seed:
            found = _unread_in(point, reasons, trinity)
            reasons = {name: [*reasons[name], why] for name, why in found.items()}
    idle = {name: " and ".join(dict.fromkeys(each)) for name, each in reasons.items()}
    for name in varied:
        if name in idle:
            raise InputError(f"Varying {name} would do nothing, as {idle[name]}.")
    unread.announce(idle)
    return [point._replace(config=point.config.with_code(told_of_unread=True)) for point in points]


def _own_where_declared(points: Sequence[Point]) -> Sequence[Point]:
    """A setting in `own` that only some variants declare is given to those alone."""
    given = {name for name in points[0].config.given if name.startswith(f"{OWN}.")}
    if not given:
        return points
    variants = {spelled(point.values): point.config for point in points}
    declared = {variant: given & _declared(config) for variant, config in variants.items()}
    known = set().union(*declared.values())

    def fitted(point: Point) -> Point:
        others = known - declared[spelled(point.values)]
        return point._replace(config=point.config.as_preset(point.config.given - others))

    return list(map(fitted, points))


def _declared(config: Config) -> set[str]:
    try:
        own = with_own_settings(find(config), config.as_preset(frozenset()), Task.of(config)).own
    except Exception:  # This run cannot start, and will say why.
        return set()
    return {f"{OWN}.{name}" for name in own}


def _unread_in(point: Point, names: Collection[str], trinity: Trinity) -> dict[str, str]:
    each = {}
    try:
        for species, config in populations(point.config).items():
            task = Task.of(config := adapted(config, trinity))
            config = with_own_settings(find(config), config, task)
            own = [name.removeprefix(f"species.{species}.") for name in names]
            each[species] = unread_among(own, config, task, trinity)
    except Exception:  # This run cannot start. It will say why, and the others may go on.
        return {}
    return unread.of_whole_run(names, point.config, each)
