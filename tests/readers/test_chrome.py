"""Reading a trace in pieces gives what the standard parser gives for the whole."""

import json
import os
import random
import signal
from itertools import chain
from typing import Any

import msgspec
import psutil
import pytest

from msprof_cli import executor
from msprof_cli.errors import InputError
from msprof_cli.executor.helpers import cores_for_each_file
from msprof_cli.readers import files
from msprof_cli.readers.chrome import ChromeTrace
from support import public, report
from support.scene import flat
from support.scene_files import kineto, self_times

DECOYS = ["},{", '"},{"', "]}", [{"a": 1}, {"b": [{}, {}]}], "中文", 7]


class Event(msgspec.Struct):
    number: int
    args: Any


def random_trace(rng):
    events = [{"number": number, "args": rng.choices(DECOYS, k=rng.randrange(4))} for number in range(60)]
    parts = [("traceEvents", events), ("deviceProperties", [{"id": 0}] * 20), ("distributedInfo", {"rank": 3})]
    whole = rng.choice([events, dict(parts), dict(parts[1:] + parts[:1])])
    return events, whole, json.dumps(whole, indent=rng.choice([None, 1]), ensure_ascii=False).encode()


@pytest.fixture(params=[1, 3], ids=["alone", "with helpers"])
def cores(request):
    with cores_for_each_file(request.param):
        yield request.param


def as_dicts(events):
    return list(map(msgspec.structs.asdict, events))


def test_helpers_do_the_work_and_one_that_dies_costs_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 200)
    (path := tmp_path / "trace.json").write_text(json.dumps([{"number": n, "args": 0} for n in range(300)]))
    parent = os.getpid()

    def convert(events):
        if os.getpid() != parent and any(event.number == 150 for event in events):
            os.kill(os.getpid(), signal.SIGKILL)
        return [(event.number, os.getpid()) for event in events]

    with cores_for_each_file(2):
        numbers, pids = zip(*chain.from_iterable(ChromeTrace(path).batches(Event, convert)), strict=True)
    assert numbers == tuple(range(300)) and len(set(pids)) == 3
    assert not [pid for pid in set(pids) - {parent} if psutil.pid_exists(pid)]


def test_a_real_trace_gives_the_same_report_in_pieces_on_several_cores(monkeypatch):
    path = min(public("models/megatron_tp2").iterdir())
    whole = report("advise", path, "--jobs", 1)
    monkeypatch.setattr(files, "_CHUNK_BYTES", 50_000)
    monkeypatch.setattr(executor, "can_fork", lambda: True)  # The test runner has a thread.
    assert report("advise", path, "--jobs", 3) == whole


@pytest.mark.parametrize("seed", range(20))
def test_wherever_the_text_is_cut(seed, cores, tmp_path, monkeypatch):
    rng, path = random.Random(seed), tmp_path / "trace.json"
    monkeypatch.setattr(files, "_CHUNK_BYTES", rng.randrange(20, 400))
    events, whole, text = random_trace(rng)
    path.write_bytes(text)
    trace = ChromeTrace(path)
    assert list(chain.from_iterable(trace.batches(Event, as_dicts))) == events
    assert trace.header.distributed_info == (None if whole is events else {"rank": 3})

    at = text.index(b'"number": %d' % rng.randrange(60))
    path.write_bytes(text[:at] + b"?" + text[at:])
    with pytest.raises(InputError, match=f"byte {at}"):
        list(ChromeTrace(path).batches(Event, as_dicts))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text, parse_int=float)),
        lambda text: json.dumps(json.loads(text, parse_int=str, parse_float=str)),
        lambda text: text.replace('"args": {}', '"args": {"bandwidth": NaN, "rates": [-Infinity]}'),
    ],
    ids=["reformatted", "whole numbers with a point", "numbers as text", "not a number"],
)
def test_a_trace_saved_again_by_a_script_gives_the_same_result(saved, tmp_path):
    path = kineto(tmp_path / "trace", scene := flat(Linear=10))
    path.write_bytes(saved(path.read_text()).encode())
    found = report("modules", path)
    assert (self_times(found), found["warnings"]) == (scene.truth, [])
