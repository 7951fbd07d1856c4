"""Do more members form niches? Each population trains, and is watched, with 128 agents a world."""

from common import parse_flags, remembered, save, show, trained

import forge
from forge import embyr
from forge.embyr.drawing import chart

MEMBERS = (2, 4, 8)


def overlap(run, **options):
    return embyr.niche_overlap(forge.survey(run, values=False, **options))


flags = parse_flags(__doc__)
results = [
    [remembered(flags, overlap, [trained(flags, 128, count, seed)], seed=seed) for count in MEMBERS]
    for seed in range(flags.seeds)
]
figure, (left, right) = chart("Niches by number of members", 3.5, columns=2)
for line, (axes, name) in enumerate([(left, "overlap"), (left, "chance"), (right, "difference")]):
    show(axes, name, MEMBERS, [[result[name] for result in row] for row in results], line)
left.set(xlabel="members", ylabel="overlap of two members' tiles")
left.legend(frameon=False, fontsize=9)
right.set(xlabel="members", ylabel="overlap minus chance; below 0 is niches")
right.axhline(0, color="grey", linewidth=0.8)
save(flags, figure, "niches")
