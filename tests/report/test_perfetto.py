"""A timeline in Perfetto's own trace processor."""

import json

import pytest

from support import SAMPLES, public, run
from support.perfetto import ask

pytestmark = pytest.mark.xdist_group("browser")

TROUBLE = "SELECT name FROM stats WHERE value > 0 AND severity IN ('error', 'data_loss')"
SLICES = "SELECT CAST(count(*) AS TEXT) FROM slice"
TRACKS = "SELECT DISTINCT name FROM thread WHERE name NOT NULL"
ARROWS = """SELECT source.category || ' to ' || target.category || ' ' || count(*) FROM flow
    JOIN slice source ON source.id = slice_out JOIN slice target ON target.id = slice_in
    GROUP BY source.category, target.category"""


@pytest.mark.parametrize("is_real", [False, True])
def test_it_loads_whole_with_a_host_track_and_arrows(browser, tmp_path, is_real):
    sides = SAMPLES / "decode/gpu", SAMPLES / "decode/npu"
    if is_real:
        sides = public("kineto/bert_h100.json.gz"), public("ascend/alexnet_db_level1")
    run("timeline", "--baseline", *sides, "-o", path := tmp_path / "timeline.json")
    events = json.loads(path.read_bytes())["traceEvents"]

    trouble, slices, tracks, arrows = ask(browser, path, TROUBLE, SLICES, TRACKS, ARROWS)
    assert trouble == []
    assert slices == [str(sum(event["ph"] == "X" for event in events))]
    assert {"Host thread 1", "Critical path"} <= set(tracks)
    counts = {ends: int(count) for ends, _, count in (text.rpartition(" ") for text in arrows)}
    assert counts["host to host"] > 20 and counts["kernel to kernel"] and counts["host to kernel"]
    assert sum(counts.values()) == sum(event["ph"] == "s" for event in events)
