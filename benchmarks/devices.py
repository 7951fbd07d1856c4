"""A device against the CPU kernels on the same machine, at several sizes of `combat`."""

import argparse

import torch
from common import describe_machine, train

SIZES = [  # Workers, worlds, members, embedding, hidden
    (1, 128, 8, 32, 64),
    (1, 1024, 8, 32, 64),
    (1, 1024, 256, 32, 64),
    (1, 1024, 8, 256, 512),
    (8, 4096, 8, 32, 64),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", default=12)
    args = parser.parse_args()
    name = torch.cuda.get_device_name(args.device) if "cuda" in args.device else args.device
    print(f"{describe_machine()}, torch {torch.__version__}, {name}\n")
    print(f"| Workers | Worlds | Members | Widths | cpu | {args.device} | Ratio |\n{'|---' * 7}|")
    for workers, worlds, members, embedding, hidden in SIZES:
        flags = ["--seconds", args.seconds, "--workers", workers, "--members", members]
        flags += [f"--set=run.worlds={worlds}", f"--set=network.embedding={embedding}"]
        flags += [f"--set=network.hidden={hidden}"]
        runs = [train("combat", *flags, "--device", device) for device in ("cpu", args.device)]
        cpu, other = (run["agent_steps"] / run["train_seconds"] for run in runs)
        size = f"{workers} | {worlds:,} | {members} | {embedding}, {hidden}"
        print(f"| {size} | {cpu:,.0f} | {other:,.0f} | {other / cpu:.1f} |", flush=True)


if __name__ == "__main__":
    main()
