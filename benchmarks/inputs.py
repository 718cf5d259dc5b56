"""Simulated inputs, kept in .bench/ between runs, and checks of results against their truth files."""

import gzip
import json
import pickle
import shutil
import sqlite3
import sys
from contextlib import closing
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import Any

from .measure import OURS, run
from .summaries import add_summaries

FOLDER = Path(".bench")
CHIPS = {"gpu": "A100", "npu": "910B2"}
LATE_RANK = 77
SNAPSHOT_BLOCKS = 5000
_SNAPSHOT_FRAMES = 20
_MODEL = ("--tp", 1, "--layers", 33)
_KERNELS_A_STEP = 400
_STRINGS_A_MILLION = 146_000
_REPEATED_BYTES = 400_000_000
_IDS = {"id", "correlation", "External id", "connection_id", "Sequence number", "Python id"}


def _simulated(folder: Path, side: str, *options: object) -> Path:
    if not (folder / "truth.json").exists():
        print(f"  writing {folder}", flush=True)
        run([*OURS, "simulate", "model", "--chip", CHIPS[side], *options, "-o", folder])
    return folder


def pair(kernels: int) -> Path:
    """A folder with `gpu` and `npu`: one rank a side, with that many kernels."""
    for side in CHIPS:
        _simulated(FOLDER / f"pair-{kernels}" / side, side, *_MODEL, "--steps", kernels // _KERNELS_A_STEP)
    _add_strings(next((FOLDER / f"pair-{kernels}").rglob("*.db")), kernels * _STRINGS_A_MILLION // 1_000_000)
    return FOLDER / f"pair-{kernels}"


def _add_strings(path: Path, wanted: int) -> None:
    """Real databases have many names and stacks that we never use, but must search through."""
    with closing(sqlite3.connect(path)) as database, database:
        count, last = database.execute("SELECT count(*), max(id) FROM STRING_IDS").fetchone()
        numbers = range(last + 1, last + 1 + wanted - count)
        rows = ((n, f"site-packages/torch/nn/modules/module.py({n}): _call_impl") for n in numbers)
        database.executemany("INSERT INTO STRING_IDS VALUES (?, ?)", rows)


def ranks(count: int, *options: object) -> Path:
    return _simulated(FOLDER / f"ranks-{count}", "npu", "--tp", 8, "--dp", count // 8, *options)


def pipeline() -> Path:
    layout = "--tp", 2, "--pp", 8, "--dp", 64, "--microbatches", 4, "--schedule", "1f1b", "--mode", "training"
    model = "--model", "qwen3-0.6b", "--layers", 8, "--steps", 4, "--late-rank", LATE_RANK
    return _simulated(FOLDER / "pipeline", "npu", *layout, *model)


def summarised_job() -> dict[str, Path]:
    """64 ranks of a training job with the summaries that `cluster -m all` reads, in each form."""
    folder = FOLDER / "cluster-64"
    forms = {"database": folder / "database", "text": folder / "text"}
    if not (finished := folder / "finished").exists():
        shutil.rmtree(folder, ignore_errors=True)
        layout = "--mode", "training", "--tp", 8, "--dp", 4, "--pp", 2, "--microbatches", 4, "--steps", 3
        add_summaries(_simulated(forms["database"], "npu", *layout), forms["text"])
        finished.touch()
    return forms


def check(report: Path, profile: Path, side: str | None = None) -> None:
    """Exit unless each module's time in a report of `modules`, or on one side of `calibrate`, is the truth's."""
    truth = json.loads((profile / "truth.json").read_text())
    expected = {(own["rank"], key): ns for own in truth["ranks"] for key, ns in own["self_ns"].items() if ns}
    prefix, steps = (f"{side}_", truth["steps"]) if side else ("", 1)
    found = {
        (row["rank"], f"{row['phase']}:{row[f'{prefix}path']}"): round(row[f"{prefix}self_ns"] * steps)
        for row in json.loads(report.read_text())["tables"]["modules"]
        if row[f"{prefix}self_ns"]
    }
    if found != expected:
        sys.exit(f"Wrong result for {profile}: {sorted(found.items() ^ expected.items())[:4]}")


def snapshot(events: int) -> Path:
    """A training loop's history. As in PyTorch's files, each event has its own list of frames that are shared."""
    path = FOLDER / f"snapshot-{events}.pickle"
    if path.exists():
        return path
    calls = [{"filename": f"/app/part{n}.py", "line": n, "name": "forward"} for n in range(_SNAPSHOT_FRAMES)]
    update = [{"filename": "/lib/torch/optim/adam.py", "line": 1, "name": "step"}, *calls[-4:]]
    history: list[dict[str, object]] = []
    while len(history) < events:
        for actions in (["alloc"], ["free_requested", "free_completed"]):
            for block, action in product(range(SNAPSHOT_BLOCKS), actions):
                frames = update if block > 0.9 * SNAPSHOT_BLOCKS else calls
                place = {"addr": block << 20, "size": 1 << 20, "stream": 0, "time_us": len(history)}
                history.append({"action": action, **place, "frames": list(frames)})
    segment = {"device": 0, "address": 0, "total_size": SNAPSHOT_BLOCKS << 20, "blocks": []}
    FOLDER.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps({"segments": [segment], "device_traces": [history]}))
    return path


def repeated_trace(real: Path, name: str) -> tuple[Path, int]:
    """A real Chrome trace, repeated with later times and new ids until it has 0.4 GB. Also how often it is there."""
    trace = json.loads(gzip.decompress(real.read_bytes()) if real.suffix == ".gz" else real.read_bytes())
    events = trace if isinstance(trace, list) else trace.pop("traceEvents")
    copies = round(_REPEATED_BYTES / len(json.dumps(events)))
    path = FOLDER / f"repeated-{name}" / name
    if path.exists():
        return path, copies
    timed = [event for event in events if event["ph"] != "M"]
    times = [Decimal(str(event["ts"])) for event in timed]
    period = int(max(times) - min(times)) + 1000
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".part").open("w") as file:
        file.write("[" if isinstance(trace, list) else json.dumps(trace).removesuffix("}") + ', "traceEvents": [')
        file.write(",\n".join(json.dumps(event) for event in events if event["ph"] == "M"))
        for copy in range(copies):
            file.writelines(f",\n{json.dumps(_later(event, copy, period))}" for event in timed)
        file.write("]" if isinstance(trace, list) else "]}")
    return path.with_suffix(".part").rename(path), copies


def _later(event: dict[str, Any], copy: int, period: int) -> dict[str, Any]:
    def renumbered(record: dict[str, Any]) -> dict[str, Any]:
        ids = {key: record[key] for key in _IDS & record.keys() if str(record[key]).isdigit()}
        return record | {key: type(old)(int(old) + copy * 10**6) for key, old in ids.items()}

    moved = renumbered(event) | {"ts": type(event["ts"])(Decimal(str(event["ts"])) + copy * period)}
    if "args" in event:
        moved["args"] = renumbered(event["args"])
    if event["name"].startswith("ProfilerStep#"):
        moved["name"] = f"ProfilerStep#{copy}"
    return moved


def packed(path: Path) -> Path:
    target = FOLDER / f"packed-{path.name}" / f"{path.name}.gz"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(gzip.compress(path.read_bytes(), 6))
    return target
