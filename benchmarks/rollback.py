"""Whether going back to the best helps `forage` and `combat`: lifetime on unseen maps."""

import argparse

from common import run_forge, scratch

import forge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="8e6")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--tolerances", nargs="+", default=["off", "3"], help="reset_tol")
    args = parser.parse_args()
    print("| Recipe | reset_tol | Lifetime by seed | Rollbacks by seed |\n|---|---|---|---|")
    for recipe in ("forage", "combat"):
        for tolerance in args.tolerances:
            flags = ["--steps", args.steps, "--workers", 1, "--no-progress"]
            flags += ["--set=evaluation.interval=0"]  # Rollback by the training score.
            if tolerance != "off":
                flags += ["--set=checkpoint.rollback=on", f"--set=checkpoint.reset_tol={tolerance}"]
            scores, counts = [], []
            for seed in range(args.seeds):
                with scratch() as folder:
                    run_forge("train", recipe, "--run", folder, "--seed", seed, *flags)
                    scores.append(f"{run_forge('eval', folder)['score']:.1f}")
                    counts.append(str(forge.load_run(folder).updates.rollback.sum()))
            print(
                f"| {recipe} | {tolerance} | {', '.join(scores)} | {', '.join(counts)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
