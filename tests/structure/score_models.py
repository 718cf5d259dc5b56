"""Scores the inferred structure on the steps that record_architectures.py recorded.

    PYTHONPATH=tests python tests/structure/score_models.py [FILE] [--vendor ascend] [--only REGEX] [--misses N]

Each step is repeated three times in a capture of bare kernels. A kernel's time counts as one of:

    right     It has its true path (one of them, where true_paths.py allows several) and its true phase.
    coarse    It has its true phase, and an ancestor of its true path, or `Block` for work in or between layers.
    declined  It has no module, or is outside the steps, whatever its phase.
    wrong     Anything else: another path, one finer than the truth, or the wrong side of forward and backward.

The steps are right if three are found, declined if the capture is left whole, and else wrong. The overall shares are
means over the runs, so each architecture weighs the same.
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

import msprof_cli
from support.corpus import DEVELOPMENT, capture_of, recorded_steps

STEPS = 3
BETWEEN_LAYERS = "Embedding|Head"
VERDICTS = ("right", "coarse", "declined", "wrong")


def verdict_on(op, path, phase):
    truths = op.path.split("|")
    if path in ("(no module)", "(outside steps)"):
        return "declined"
    if (phase == "backward") != (op.phase == "backward"):
        return "wrong"
    if path in truths:
        return "right"
    if path == "Block" and op.path == BETWEEN_LAYERS:
        return "coarse"
    ancestor = "Layer" if path == "Block" else path
    return "coarse" if any(f"{truth}/".startswith(f"{ancestor}/") for truth in truths) else "wrong"


def score(step, folder, vendor="gpu"):
    """The share of time by verdict, the number of steps found, and the share of each kind of miss."""
    ops = step * STEPS
    found = msprof_cli.kernels(capture_of(folder, ops, vendor), structure="inferred")
    total_ns = sum(op.time_ns for op in ops)
    shares, misses = Counter(), Counter()
    for (op, path, phase), count in Counter(zip(ops, found["path"], found["phase"], strict=True)).items():
        verdict, share = verdict_on(op, path, phase), count * op.time_ns / total_ns
        shares[verdict] += share
        if verdict != "right":
            misses[f"{verdict}: {op.name} of {op.path} ({op.phase}) is in {path} ({phase})"] += share
    return shares, found["step"].nunique(), misses


def verdict_on_steps(count):
    if count == STEPS:
        return "right"
    return "declined" if count <= 1 else "wrong"


def print_row(name, shares, steps):
    print(f"{name:28}", *(f"{shares[verdict]:8.1%}" for verdict in VERDICTS), "", steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", default=DEVELOPMENT)
    parser.add_argument("--vendor", choices=("gpu", "ascend"), default="gpu")
    parser.add_argument("--only", default="", help="score the runs whose names match")
    parser.add_argument("--misses", type=int, default=0, help="list this many of each run's largest misses")
    options = parser.parse_args()
    runs = {name: step for name, step in recorded_steps(options.file).items() if re.search(options.only, name)}
    overall, steps = Counter(), Counter()
    print(f"{'':28}", *(f"{verdict:>8}" for verdict in VERDICTS), " steps")
    for name, step in runs.items():
        with tempfile.TemporaryDirectory() as folder:
            shares, count, misses = score(step, Path(folder), options.vendor)
        print_row(name, shares, f"{verdict_on_steps(count)} ({count})")
        for miss, share in misses.most_common(options.misses):
            print(f"    {share:6.1%} {miss}")
        overall.update({verdict: share / len(runs) for verdict, share in shares.items()})
        steps[verdict_on_steps(count)] += 1
    print_row("overall", overall, ", ".join(f"{count} {verdict}" for verdict, count in steps.most_common()))


if __name__ == "__main__":
    main()
