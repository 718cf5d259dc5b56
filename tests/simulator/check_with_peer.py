"""Check that msprof-analyze, a client that we did not write, reads the default simulated model as we do.

Usage: python tests/simulator/check_with_peer.py PATH/TO/msprof-analyze
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def our_times(profile):
    found = json.loads(output_of(sys.executable, "-m", "msprof_cli", "modules", profile, "--format", "json"))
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


def main(peer):
    with tempfile.TemporaryDirectory() as scratch:
        profile = Path(scratch) / "profile"
        output_of(sys.executable, "-m", "msprof_cli", "simulate", "model", "--chip", "910B2", "-o", profile)
        ours, theirs = our_times(profile), peer_times(peer, profile, Path(scratch) / "peer")
    print(f"Time inside modules: {ours.total():,} ns by msprof-cli, {theirs.total():,} ns by msprof-analyze.")
    if different := sorted(key for key in ours | theirs if ours[key] != theirs[key]):
        sys.exit("\n".join(f"rank {key[0]}, {key[1]}: {ours[key]} against {theirs[key]}" for key in different))
    print(f"All {len(ours)} modules of all ranks agree to the nanosecond.")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
