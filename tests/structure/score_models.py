"""Scores the inferred structure on the steps that record_architectures.py recorded.

    PYTHONPATH=tests python tests/structure/score_models.py [FILE] [--vendor ascend] [--only REGEX] [--misses N]

Each step is repeated three times in a capture of bare kernels. A kernel's time counts as one of:

    right     It has its true path (one of them, where true_paths.py allows several) and its true phase.
    coarse    It has its true phase, and an ancestor of its true path, or `Block` for work in or between layers.
    declined  It has no module, or is outside the steps, whatever its phase.
    wrong     Anything else: another path, one finer than the truth, or the wrong side of forward and backward.

The steps are right if three are found, each within 2% of its time, and declined if the capture is left whole. The
overall shares are means over the runs, so each architecture weighs the same.
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

from support.corpus import DEVELOPMENT, recorded_steps, score

VERDICTS = ("right", "coarse", "declined", "wrong")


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
            shares, of_steps, misses = score(step, Path(folder), options.vendor)
        print_row(name, shares, of_steps)
        for miss, share in misses.most_common(options.misses):
            print(f"    {share:6.1%} {miss}")
        overall.update({verdict: share / len(runs) for verdict, share in shares.items()})
        steps[of_steps] += 1
    print_row("overall", overall, ", ".join(f"{count} {verdict}" for verdict, count in steps.most_common()))


if __name__ == "__main__":
    main()
