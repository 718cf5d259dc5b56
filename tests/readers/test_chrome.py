"""Reading a trace in pieces gives what the standard parser gives for the whole."""

import json
import random
from typing import Any

import msgspec
import pytest

from msprof_cli.errors import InputError
from msprof_cli.readers import files
from msprof_cli.readers.chrome import ChromeTrace
from support import report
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


@pytest.mark.parametrize("seed", range(30))
def test_wherever_the_text_is_cut(seed, tmp_path, monkeypatch):
    rng, path = random.Random(seed), tmp_path / "trace.json"
    monkeypatch.setattr(files, "_CHUNK_BYTES", rng.randrange(20, 400))
    events, whole, text = random_trace(rng)
    path.write_bytes(text)
    trace = ChromeTrace(path)
    assert [msgspec.structs.asdict(event) for batch in trace.batches(Event) for event in batch] == events
    assert trace.header.distributed_info == (None if whole is events else {"rank": 3})

    at = text.index(b'"number": %d' % rng.randrange(60))
    path.write_bytes(text[:at] + b"?" + text[at:])
    with pytest.raises(InputError, match=f"byte {at}"):
        list(ChromeTrace(path).batches(Event))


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
