"""The public Python names, as `public_surface.txt` records them. The API reference shows these."""

import importlib
from pathlib import Path

RECORD = Path(__file__).with_name("public_surface.txt")
# Users are given instances of these classes. Where they are defined is private.
GIVEN = {
    "Actor": "forge.trinity.acting.actor",
    "Chart": "forge.embyr.figures.drawing",
    "Decision": "forge.ethyr.torch.rl.rollout",
    "Gaussian": "forge.ethyr.torch.rl.distributions",
    "Hybrid": "forge.ethyr.torch.rl.distributions",
    "Legend": "forge.blade.observed",
    "MultiCategorical": "forge.ethyr.torch.rl.distributions",
    "Offer": "forge.ethyr.search.archive",
    "Outputs": "forge.ethyr.torch.rl.one_member.network",
    "Report": "forge.trinity.sword",
    "Run": "forge.embyr.tables.run",
    "RunArchive": "forge.trinity.population.run_archive",
    "Scores": "forge.api.evaluator",
    "StandalonePolicy": "forge.trinity.exporting.standalone",
    "State": "forge.blade.world.layout",
    "Survey": "forge.blade.observed",
    "SurvivalEnv": "forge.blade.export.single",
    "Terms": "forge.ethyr.torch.rl.loss",
    "Training": "forge.trinity.runs.callbacks",
    "VariantWorld": "forge.blade.variant.world",
    "World": "forge.blade.world",
    "WorldView": "forge.blade.variant.views",
}


def recorded():
    """The words of each name in the record. A name may have several lines."""
    lines = [line for line in RECORD.read_text().splitlines() if line and line[0] != "#"]
    surface = {}
    for name, _, words in (line.partition(":") for line in lines):
        surface.setdefault(name, []).extend(words.split())
    return surface


def public_names():
    """`(full name, the module or class that has it, name, arguments)` for each Python name."""
    paths = {path: words for path, words in recorded().items() if "." in path and " " not in path}
    parts = (path.rpartition(".") for path in paths if path.startswith("forge."))
    homes = {name: home for home, _, name in parts} | GIVEN
    for path, words in paths.items():
        home, _, name = path.rpartition(".")
        if home.partition(".")[0] == "forge":
            owner = importlib.import_module(home)
        else:
            owner = getattr(importlib.import_module(homes[home]), home)
        yield path, owner, name, [word.rstrip("=") for word in words]
