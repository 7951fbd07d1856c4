"""A tournament's result as a table."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def standings(result: Mapping[str, Any]) -> str:
    if "species" in result:
        return "\n\n".join(f"{name}\n{standings(own)}" for name, own in result["species"].items())
    entries, wins = result["entries"], result["head_to_head"]
    ranked = ranking(entries)
    largest = max(abs(score_so_far(entry)) for entry in entries) or 1
    decimals = max(2 - math.floor(math.log10(largest)), 1)
    places = [str(place + 1) for place in range(len(entries))]
    nash = ["Nash average", "weight"] if "payoff" in result else []  # It may have been stored.
    rows = [["", "entry", "score", "95% interval", "rating", *nash, *(f"vs {p}" for p in places)]]
    for place, index in zip(places, ranked, strict=True):
        entry = entries[index]
        shares = ["" if other == index else f"{wins[index][other]:.0%}" for other in ranked]
        rating = [f"{entry['rating']:.1f}"]
        if nash:
            rating += [f"{entry['nash_average']:z,.{decimals}f}", f"{entry['nash_weight']:.0%}"]
        rows.append([place, entry["name"], *_score_cells(entry, decimals), *rating, *shares])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [">", "<", *">" * (len(widths) - 2)]
    lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows]
    combat = {True: ", with combat", False: ", without combat", None: ""}[result["combat"]]
    agents = "one agent" if result["agents"] == 1 else f"up to {result['agents']} agents"
    episode = "" if combat else "one episode in each or, with births, "
    footing = (
        f"{result['env']}{combat}: {result['worlds']} worlds of {agents}, and {episode}"
        f"the lives that began in {result['ticks']:,} ticks. `vs` is the share of worlds won."
    )
    notes = [*unfinished_lives(entries), *_cycles(result), *_progress(result, decimals)]
    return "\n".join([*lines, "", footing, *notes, *_cross_play(result, decimals)])


def score_so_far(entry: Mapping[str, Any]) -> float:
    """The score or, where unfinished lives left none, the mean return up to the end of play."""
    return float(entry["partial_score"] if entry["score"] is None else entry["score"])


def ranking(entries: Sequence[Mapping[str, Any]]) -> list[int]:
    return sorted(range(len(entries)), key=lambda index: -score_so_far(entries[index]))


def unfinished_lives(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """A note for each entry whose lives outlasted the tournament."""
    return [
        f"{entry['name']}: {alive:,} of {alive + entry['lives']:,} lives had not ended, so "
        + (
            "it has no score, and is compared by its returns so far."
            if entry["score"] is None
            else "its score is a lower bound."
        )
        for entry in entries
        if (alive := entry.get("alive"))
    ]


def _score_cells(entry: Mapping[str, Any], decimals: int) -> tuple[str, str]:
    score, (low, high) = f"{score_so_far(entry):,.{decimals}f}", entry["interval"]
    if entry["score"] is None:
        return f"{score} so far", ""
    if entry.get("score_is_lower_bound"):
        return f"at least {score}", f"{low:,.{decimals}f} or more"
    return score, f"{low:,.{decimals}f} to {high:,.{decimals}f}"


def _cross_play(result: Mapping[str, Any], decimals: int) -> list[str]:
    names = [entry["name"] for entry in result["entries"]]
    return [
        f"{name} among the other species of {company}: {score:,.{decimals}f}"
        for name, scores in zip(names, result.get("cross_play", ()), strict=False)
        for company, score in zip(result.get("against", names), scores, strict=True)
        if score is not None
    ]


def _cycles(result: Mapping[str, Any]) -> list[str]:
    names = [entry["name"] for entry in result["entries"]]
    return [
        f"A cycle: {' beats '.join(names[index] for index in [*cycle, cycle[0]])}."
        for cycle in result.get("cycles", ())
    ]


def _progress(result: Mapping[str, Any], decimals: int) -> list[str]:
    lines = []
    for *_, before, now in result.get("past", ()):
        lead, margin = result["payoff"][now][before], result["payoff_margin"][now][before]
        verdict = "ahead of" if lead > margin else "behind" if lead < -margin else "level with"
        newer, older = (result["entries"][index]["name"] for index in (now, before))
        lines.append(
            f"{newer} is {verdict} {older}: {lead:+,.{decimals}f} ± {margin:,.{decimals}f}."
        )
    return lines
