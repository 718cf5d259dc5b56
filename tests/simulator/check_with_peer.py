"""Check that msprof-analyze, a client that we did not write, reads the default simulated model as we do, and that
our `cluster -m all` writes what its own does.

Usage: PYTHONPATH=. python tests/simulator/check_with_peer.py PATH/TO/msprof-analyze
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.cluster_outputs import compare_outputs
from benchmarks.summaries import add_summaries

OURS = sys.executable, "-m", "msprof_cli"
REAL_JOBS = Path(__file__).parents[3] / "shared/data/ascend"


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def our_times(profile):
    found = json.loads(output_of(*OURS, "modules", profile, "--format", "json"))
    rows = found["tables"]["modules"]
    return +Counter({(row["rank"], row["path"]): row["self_ns"] for row in rows if not row["path"].startswith("(")})


def peer_times(peer, profile, output):
    log = output_of(peer, "cluster", "-m", "module_statistic", "-d", profile, "-o", output, "--force")
    path, times = output / "cluster_analysis_output" / "cluster_analysis.db", Counter()
    if not path.exists():  # It exits with 0 even when it fails.
        sys.exit(f"msprof-analyze wrote no result:\n{log}")
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute('SELECT rankID, parentModule, module, "totalKernelDuration(ns)" FROM ModuleStatistic')
        for rank, parent, module, total_ns in rows:
            times[int(rank), f"{parent or ''}/{module}".lstrip("/")] += round(total_ns)
    return times


def check_modules(peer):
    with tempfile.TemporaryDirectory() as scratch:
        profile = Path(scratch) / "profile"
        output_of(*OURS, "simulate", "model", "--chip", "910B2", "-o", profile)
        ours, theirs = our_times(profile), peer_times(peer, profile, Path(scratch) / "peer")
    print(f"Time inside modules: {ours.total():,} ns by msprof-cli, {theirs.total():,} ns by msprof-analyze.")
    if different := sorted(key for key in ours | theirs if ours[key] != theirs[key]):
        sys.exit("\n".join(f"rank {key[0]}, {key[1]}: {ours[key]} against {theirs[key]}" for key in different))
    print(f"All {len(ours)} modules of all ranks agree to the nanosecond.")


def jobs_in(scratch):
    """The real jobs are copied, as msprof-analyze opens its input for writing."""
    simulated = [scratch / "simulated_db", scratch / "simulated_text"]
    layout = "--model", "tiny", "--mode", "training", "--tp", 2, "--dp", 3, "--pp", 2
    output_of(*OURS, "simulate", "model", "--chip", "910B2", *layout, "-o", simulated[0])
    add_summaries(*simulated)
    yield from ((job, mode) for job in simulated for mode in ("all", "communication_time", "communication_matrix"))
    if not REAL_JOBS.is_dir():
        print("Skipped the real jobs: the public captures in ../shared/data are absent.")
        return
    for name in ("alexnet_db_level1", "alexnet_text_level1", "qwen3_tables"):
        yield shutil.copytree(REAL_JOBS / name, scratch / name, copy_function=shutil.copyfile), "all"


def check_cluster(peer):
    with tempfile.TemporaryDirectory() as scratch:
        for job, mode in jobs_in(Path(scratch).resolve()):
            ours, theirs = (job.with_name(f"{job.name}-{mode}-{tool}") for tool in ("ours", "peer"))
            output_of(*OURS, "cluster", "-m", mode, "-d", job, "-o", ours)
            output_of(peer, "cluster", "-m", mode, "-d", job, "-o", theirs, "--force")
            count, different = compare_outputs(ours, theirs)
            if different:
                sys.exit("\n".join([f"{job.name}, -m {mode}: {len(different):,} differences", *different[:20]]))
            print(f"{job.name}, -m {mode}: all {count:,} values agree.", flush=True)


def main(peer):
    check_modules(peer)
    check_cluster(peer)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
