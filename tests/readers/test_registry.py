"""A new format is one module and one line, and reading never changes a trace."""

import pickle
import weakref

import pandas as pd
import pytest

from msprof_cli.columns import Names
from msprof_cli.profile import details, sums
from msprof_cli.profile.load import digest_rank
from msprof_cli.readers import discover, registry
from msprof_cli.readers.formats import Family, Format, ReadOptions
from msprof_cli.trace import attribution
from msprof_cli.trace.model import Need, Trace, Work
from msprof_cli.trace.modules import STRUCTURES
from msprof_cli.trace.rank import Rank, RankOptions
from support import SAMPLES, report
from support.scene import repeated
from support.scene_files import ascend


def _is_toy(probe):
    return probe.text.startswith("toy\n")


def _read_toy(source, _options):
    name, start, end, kind = zip(*map(str.split, source.path.read_text().splitlines()[1:]), strict=True)
    work = Work(name=Names.of(name), start=start, end=end, kind=kind)
    return [Trace(source.path, source.format.name, None, work)]


TOY = Format("toy", Family("toy", "toy traces"), _is_toy, _read_toy, remedies={"modules": "Pass --toy-modules."})


def test_a_registered_format_serves_every_command(tmp_path, monkeypatch):
    for module in (registry, discover):
        monkeypatch.setattr(module, "FORMATS", (*registry.FORMATS, TOY))
    for rank in (2, 10):
        (tmp_path / f"rank{rank}.txt").write_text(f"toy\ngemm 100 {100 + rank} 0\nAllReduce 200 230 1\n")
    ranks = report("modules", tmp_path)["tables"]["ranks"]
    assert [(row["rank"], row["compute_ns"], row["comm_ns"]) for row in ranks] == [(2, 2, 30), (10, 10, 30)]
    assert report("inspect", tmp_path)["tables"]["holes"][0]["remedy"] == "Pass --toy-modules."
    summary = report("match", tmp_path)["summary"]
    assert (summary["source"], summary["ranks"], summary["exchanges"]) == ("toy", [2, 10], 1)


@pytest.mark.parametrize("profile", ["pair/gpu.sqlite", "pair/npu"])
def test_summarising_leaves_the_trace_whole(profile):
    trace = registry.read_source(discover.find_profile(SAMPLES / profile).sources[0], ReadOptions())[0]
    before = pickle.dumps(trace)
    digest_rank(Rank(trace, RankOptions(steps=frozenset([1]))), STRUCTURES)
    assert len(trace.ranges) and pickle.dumps(trace) == before


@pytest.mark.parametrize("profile", ["pair/gpu.sqlite", "pair/npu", "demo/gpu", "demo/npu"])
def test_reading_builds_nothing_of_pandas(profile, monkeypatch):
    for kind in (pd.DataFrame, pd.Series, pd.Categorical):
        monkeypatch.setattr(kind, "__init__", lambda *_, **__: pytest.fail("A reader used pandas."))
    source = discover.find_profile(SAMPLES / profile).sources[0]
    assert len(registry.read_source(source, ReadOptions(~Need.NOTHING))[0].work)


def test_a_ranks_host_ranges_are_freed_before_it_is_summarised(monkeypatch):
    ranges, alive = [], []

    def attribute(trace, *arguments, **options):
        ranges.append(weakref.ref(trace.ranges))
        return attribution.attribute(trace, *arguments, **options)

    def detail_rows(*arguments):
        alive.append(ranges[-1]() is not None)
        return details.detail_rows(*arguments)

    monkeypatch.setattr("msprof_cli.trace.rank.attribute", attribute)
    monkeypatch.setattr(sums, "detail_rows", detail_rows)
    report("advise", SAMPLES / "pair/npu", "-j1", "--structure", "marks")
    assert alive == [False, False]


@pytest.mark.parametrize(
    ("recorded", "dtype"), [("INT64", "int64"), ("DT_INT32", "int32"), ("UINT8", "uint8"), ("long int", "int64")]
)
def test_integer_types_are_named(tmp_path, recorded, dtype):
    scene = repeated(lambda scene: scene.leaf("Embedding", 5, kernel="GatherV2", dtype=recorded))
    assert {row["dtype"] for row in report("modules", ascend(tmp_path, scene))["tables"]["details"]} == {dtype}
