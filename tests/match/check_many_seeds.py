"""Late ranks in simulated jobs of random layouts, from all ranks and from a quarter of them. It takes some minutes.

Usage: python tests/match/check_many_seeds.py HEALTHY_JOBS LATE_JOBS
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import msprof_cli
from msprof_cli.recipes.simulate.model import simulate_model
from msprof_cli.simulator.profile import Destination
from msprof_cli.simulator.workload.faults import LateRank

LAYOUTS = [(2, 2, 2), (4, 2, 1), (4, 1, 2), (1, 4, 2), (8, 1, 1), (1, 8, 1)]


def outcome(folder, ranks, late):
    findings = msprof_cli.match(folder, ranks=ranks, jobs=1).tables["findings"]
    findings = findings[findings["ranks"].map(len) + (findings["kind"] == "late_rank") > 0]  # Uneven work is no fault.
    if findings.empty:
        return "no finding"
    first = findings.iloc[0]
    return f"{'certain' if first['certain'] else 'uncertain'}, {'right' if late in first['ranks'] else 'another rank'}"


def main(healthy, late_jobs):
    counts = Counter()
    for seed in range(healthy + late_jobs):
        chance = random.Random(seed)
        layout = dict(zip(("tp", "dp", "pp"), chance.choice(LAYOUTS), strict=True))
        late = chance.randrange(8) if seed < late_jobs else None
        job = {"model": "tiny", "mode": "training", "microbatches": 2, "steps": 4, "noise": chance.choice([0.01, 0.05])}
        with tempfile.TemporaryDirectory() as folder:
            fault = {} if late is None else {"late_rank": LateRank(late, 20_000_000)}
            simulate_model(chip="910B3", seed=seed, destination=Destination(Path(folder)), **job, **layout, **fault)
            for name, ranks in (("all", None), ("quarter", chance.sample(range(8), 2))):
                counts["healthy" if late is None else "late", name, found := outcome(folder, ranks, late)] += 1
                if found == "certain, another rank" or (late is not None and not ranks and found != "certain, right"):
                    print(found, seed, layout, late, ranks, flush=True)
    for key, count in sorted(counts.items()):
        print(count, *key, sep="\t")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
