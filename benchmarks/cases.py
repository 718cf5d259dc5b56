"""Each case measures some commands side by side, checks their results, and yields its targets."""

import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from . import inputs
from .cluster_outputs import compare_outputs
from .measure import GIB, OURS, Command, in_turn, released, run

_REPORT = inputs.FOLDER / "report.json"
_PUBLIC = Path("../shared/data")
_REAL_TRACES = {
    "kineto.json": "kineto/qwen_h100.json.gz",
    "trace_view.json": "ascend/alexnet_text_level1/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json",
}


class Target(NamedTuple):
    what: str
    value: float
    least: float = 0
    most: float = float("inf")


@dataclass(frozen=True)
class Settings:
    peer: Path | None
    release: Path | None
    rounds: int


def _calibrate(pair: Path) -> Command:
    """As a user runs it: the answer goes to the terminal."""
    return [*OURS, "calibrate", "--baseline", pair / "gpu", pair / "npu"]


def _check_pair(pair: Path) -> None:
    run([*_calibrate(pair), "-o", _REPORT])
    inputs.check(_REPORT, pair / "gpu", "baseline")
    inputs.check(_REPORT, pair / "npu", "candidate")


def _bare_read(pair: Path) -> Command:
    return [sys.executable, Path(__file__).with_name("bare_read.py"), pair]


def small(settings: Settings) -> Iterator[Target]:
    _check_pair(pair := inputs.pair(100_000))
    commands = {"msprof-cli": _calibrate(pair), "bare read": _bare_read(pair)}
    with tempfile.TemporaryDirectory() as scratch:
        if settings.peer:
            sides = "-d", pair.resolve() / "npu", "--baseline_profiling_path", pair.resolve() / "gpu/gpu.sqlite"
            options = "-m", "calibrate_npu_gpu", "-o", scratch, "--force"
            commands["msprof-analyze"] = [settings.peer, "cluster", *sides, *options]
        ours, _, *peer = in_turn(commands, settings.rounds)
        if peer and not any(Path(scratch).rglob("*.db")):
            sys.exit("msprof-analyze wrote no result.")
    yield from (Target("0.1M: times faster than msprof-analyze", own.seconds / ours.seconds, least=25) for own in peer)


def million(settings: Settings) -> Iterator[Target]:
    _check_pair(pair := inputs.pair(1_000_000))
    commands = {"msprof-cli": _calibrate(pair), "bare read": _bare_read(pair)}
    commands["inferred"] = [*_calibrate(pair), "--structure", "inferred"]
    commands["with a page"] = [*_calibrate(pair), "-o", inputs.FOLDER / "report.html"]
    ours, bare, inferred, with_page = in_turn(commands, settings.rounds)
    yield Target("1M: with a page, over without", with_page.seconds / ours.seconds, most=1.2)
    yield Target("1M: inferred over marks", inferred.seconds / ours.seconds, most=1.1)
    yield Target("1M: time over the bare read's", ours.seconds / bare.seconds, most=1.5)
    yield Target("1M: peak GiB", ours.peak / GIB, most=1)


def cache(settings: Settings) -> Iterator[Target]:
    pair = inputs.pair(1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        caching = [*_calibrate(pair), "--cache", scratch]
        plain, _ = in_turn({"no cache": _calibrate(pair), "filling it": caching}, 1)
        # Each round asks for other steps, so that it finds the columns but no summary.
        later = [run([*caching, "--steps", f"{first}-2400", "--depth", 3]) for first in range(2, 2 + settings.rounds)]
        print(f"  from it: {(typical := median_low(later))}")
        run([*caching, "--steps", "0-2500", "-o", _REPORT])
    inputs.check(_REPORT, pair / "gpu", "baseline")
    inputs.check(_REPORT, pair / "npu", "candidate")
    yield Target("1M: other steps from the cache, over a run without it", typical.seconds / plain.seconds, most=0.3)


def advise(settings: Settings) -> Iterator[Target]:
    profile = next((inputs.pair(100_000) / "npu").glob("*_ascend_pt")).resolve()
    large = inputs.pair(1_000_000) / "npu"
    commands = {f"1M, {name}": [*OURS, name, large] for name in ("advise", "modules")}
    advised, summed = in_turn(commands, settings.rounds)
    yield Target("1M: advise over modules", advised.seconds / summed.seconds, most=1.5)
    with tempfile.TemporaryDirectory() as scratch:
        commands = {"0.1M, advise": [*OURS, "advise", profile]}
        if settings.peer:
            commands["0.1M, msprof-analyze"] = [
                settings.peer,
                "advisor",
                "all",
                "-d",
                profile,
                "-o",
                scratch,
                "--force",
            ]
        ours, *peer = in_turn(commands, min(settings.rounds, 2))
        if peer and not any(Path(scratch).rglob("*.html")):
            sys.exit("msprof-analyze wrote no result.")
    yield from (Target("0.1M: times faster than advisor all", own.seconds / ours.seconds, least=10) for own in peer)


def replay(settings: Settings) -> Iterator[Target]:
    folder = inputs.pipeline()
    commands = {name: [*OURS, name, folder, "-o", inputs.FOLDER / f"{name}.json"] for name in ("advise", "modules")}
    advised, summed = in_turn(commands, 1)
    findings = json.loads((inputs.FOLDER / "advise.json").read_text())["tables"]["findings"]
    named = [finding["ranks"] for finding in findings if finding["kind"] == "late_rank"]
    yield Target("1,024 ranks of a pipeline: the late rank is named", named == [[inputs.LATE_RANK]], least=1)
    yield Target("1,024 ranks of a pipeline: seconds beyond reading", advised.seconds - summed.seconds, most=60)
    yield Target("1,024 ranks of a pipeline: peak GiB", advised.peak / GIB, most=2)


def small_ranks(settings: Settings) -> Iterator[Target]:
    folder = inputs.ranks(1024, "--model", "tiny")
    programs = {"ours": OURS} | ({"the last release": released(settings.release)} if settings.release else {})
    with tempfile.TemporaryDirectory() as scratch:
        reports = {name: Path(scratch) / f"{name}.json" for name in programs}
        commands = {name: [*programs[name], "modules", folder, "--jobs", 1, "-o", reports[name]] for name in programs}
        ours, *before = in_turn(commands, 1)
        in_turn({"workbook": [*OURS, "modules", reports["ours"], "-o", Path(scratch) / "ours.xlsx"]}, 1)
        inputs.check(reports["ours"], folder)
    yield from (Target("1,024 ranks: over the last release", ours.seconds / cost.seconds, most=0.5) for cost in before)


def ten_million(settings: Settings) -> Iterator[Target]:
    _check_pair(pair := inputs.pair(10_000_000))
    commands = {"10M": _calibrate(pair), "1M": _calibrate(inputs.pair(1_000_000))}
    large, tenth = in_turn(commands, 1)
    yield Target("10M: time over ours for 1M", large.seconds / tenth.seconds, most=11)
    yield Target("10M: peak GiB", large.peak / GIB, most=2)


def large_json(settings: Settings) -> Iterator[Target]:
    if not _PUBLIC.is_dir():
        print(f"  skipped: there is no {_PUBLIC}")
        return
    for name, real in _REAL_TRACES.items():
        trace, copies = inputs.repeated_trace(_PUBLIC / real, name)
        expected_ns = copies * _kernel_ns([*OURS, "modules", _alone(_PUBLIC / real), "-o", _REPORT])
        for path, opener in ((trace, "open"), (inputs.packed(trace), "gzip.open")):
            script = f"import gzip, json, os, sys; json.load({opener}(sys.argv[1], 'rb')); os._exit(0)"
            commands = {
                f"{path.name}, modules": [*OURS, "modules", path],
                "json.load": [sys.executable, "-c", script, path],
            }
            ours, plain = in_turn(commands, settings.rounds)
            yield Target(f"{path.name}: time over json.load's", ours.seconds / plain.seconds, most=0.5)
            yield Target(f"{path.name}: peak over the text's size", ours.peak / trace.stat().st_size, most=3)
        is_right = _kernel_ns([*OURS, "modules", trace, "-o", _REPORT]) == expected_ns
        yield Target(f"{name}: {copies} times the kernel time of the real trace", is_right, least=1)


def _alone(path: Path) -> Path:
    """A copy, without the tables beside it that its reader would use."""
    (folder := inputs.FOLDER / "alone").mkdir(exist_ok=True)
    return Path(shutil.copyfile(path, folder / path.name))


def _kernel_ns(command: Command) -> int:
    run(command)
    rows = json.loads(_REPORT.read_text())["tables"]["categories"]
    return sum(row["total_ns"] for row in rows if row["category"] != "communication")


def snapshot(settings: Settings) -> Iterator[Target]:
    path = inputs.snapshot(1_000_000)
    load = [sys.executable, "-c", "import os, pickle, sys; pickle.load(open(sys.argv[1], 'rb')); os._exit(0)", path]
    ours, plain = in_turn({"memory": [*OURS, "memory", path, "-o", _REPORT], "pickle.load": load}, settings.rounds)
    peak = json.loads(_REPORT.read_text())["summary"]["peak_allocated_bytes"]
    yield Target("A snapshot of 1M events: the right peak", peak == inputs.SNAPSHOT_BLOCKS << 20, least=1)
    yield Target("A snapshot of 1M events: time over pickle.load's", ours.seconds / plain.seconds, most=3)


def pool(settings: Settings) -> Iterator[Target]:
    folder = inputs.ranks(64, "--layers", 33, "--steps", 50)
    commands = {f"--jobs {jobs}": [*OURS, "modules", folder, "--jobs", jobs, "-o", _REPORT] for jobs in (1, 2)}
    one, two = in_turn(commands, settings.rounds)
    inputs.check(_REPORT, folder)
    yield Target("64 ranks: speed-up with --jobs 2", one.seconds / two.seconds, least=1.6)


def dask(settings: Settings) -> Iterator[Target]:
    folder = inputs.ranks(1024, "--model", "tiny")
    command = [*OURS, "modules", folder, "-o", _REPORT]
    in_turn({"in process": [*command, "--jobs", 1]}, 1)
    inputs.check(_REPORT, folder)
    expected = json.loads(_REPORT.read_text())
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        common = ["--scheduler-file", Path(scratch) / "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
        scheduler = ["scheduler", *common, "--port", 0, "--dashboard-address", "127.0.0.1:0"]
        worker = ["worker", *common, "--nthreads", 1, "--no-nanny", "--dashboard-address", "127.0.0.1:0"]
        for arguments in (scheduler, worker, worker):
            started = [sys.executable, "-m", "dask", *map(str, arguments)]
            last = stack.enter_context(subprocess.Popen(started, stderr=subprocess.DEVNULL))
            stack.callback(last.kill)
        time.sleep(5)
        (whole,) = in_turn({"two Dask workers": [*command, *common[:2]]}, 1)
        yield Target("1,024 ranks on Dask: the same result", json.loads(_REPORT.read_text()) == expected, least=1)
        threading.Timer(whole.seconds / 2, last.kill).start()
        in_turn({"one of them killed midway": [*command, *common[:2]]}, 1)
        survived = last.poll() is not None and json.loads(_REPORT.read_text()) == expected
    yield Target("1,024 ranks on Dask: the same after a kill", survived, least=1)
    yield Target("1,024 ranks on Dask: the driver's peak GiB", whole.peak / GIB, most=1)


def match(settings: Settings) -> Iterator[Target]:
    done = subprocess.run([sys.executable, Path(__file__).with_name("match_scale.py")], check=False)
    yield Target("match, 1,024 ranks: right, within 30 s and 2 GiB", not done.returncode, least=1)


def cluster(settings: Settings) -> Iterator[Target]:
    for form, job in inputs.summarised_job().items():
        with tempfile.TemporaryDirectory() as scratch:
            outputs, common = (Path(scratch) / "ours", Path(scratch) / "peer"), ("cluster", "-d", job.resolve())
            commands = {f"{form}, msprof-cli": [*OURS, *common, "-o", outputs[0]]}
            if settings.peer:
                commands[f"{form}, msprof-analyze"] = [settings.peer, *common, "-o", outputs[1], "--force"]
            ours, *peer = in_turn(commands, settings.rounds)
            for own in peer:
                yield Target(f"64 ranks, {form}: the same values", not compare_outputs(*outputs)[1], least=1)
                yield Target(f"64 ranks, {form}: times faster than msprof-analyze", own.seconds / ours.seconds, least=5)


_CASES = (
    small,
    million,
    cache,
    advise,
    replay,
    small_ranks,
    ten_million,
    large_json,
    snapshot,
    pool,
    dask,
    match,
    cluster,
)
CASES = {case.__name__: case for case in _CASES}
