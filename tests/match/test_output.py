"""What `match` shows and writes, and where it runs."""

import csv
import io
import re
import shutil
import subprocess
import sys

import pytest

from support import ROOT, report, run
from support.match import GLOO, call, findings, group, tensor, write_msprobe
from support.outputs import chromium, opened

SKIPPED = GLOO / "skip_collective"


def test_the_verdict_comes_first_and_then_the_ranks_side_by_side():
    lines = run("match", SKIPPED).stdout.splitlines()
    assert lines[0] == "Rank 1 skipped a call, in step 1."
    assert "Rank 0 Rank 1 Rank 2 Rank 3" in [" ".join(line.split()) for line in lines]
    assert "train.py:167 train.py:171 train.py:167 train.py:167" in [" ".join(line.split()) for line in lines]
    assert max(map(len, lines)) <= 80


def test_only_a_requested_gate_exits_1():
    run("match", SKIPPED / "msprobe", "--fail-on-findings", status=1)
    run("match", GLOO / "healthy_tricky/msprobe", "--fail-on-findings")


def test_every_format(tmp_path):
    files = [tmp_path / f"out.{ending}" for ending in ("json", "csv", "md", "xlsx", "xml", "parquet", "db")]
    result = run("match", SKIPPED / "msprobe", "--format", "csv", *(part for file in files for part in ("-o", file)))
    assert all(file.stat().st_size for file in files)
    assert len(list(csv.DictReader(io.StringIO(result.stdout)))) == 32
    assert "Rank 1 skipped a call" in (tmp_path / "out.md").read_text()


def test_the_graph_has_a_node_for_each_call_and_quotes_names(tmp_path):
    pair, odd = group(0, 1), 'a"];<b>\\'
    ranks = {0: [call("send", tensor(), 1), call(odd, group=pair)], 1: [call("recv", None, 0), call(odd, group=pair)]}
    run("match", write_msprobe(tmp_path / "run", ranks), "-o", tmp_path / "graph.dot")
    bare = re.sub(r'"(?:[^"\\]|\\.)*"', "", (tmp_path / "graph.dot").read_text())
    assert "<b>" not in bare
    assert re.findall(r"^ +(\w+) \[(?:label|shape=ellipse)", bare, re.MULTILINE) == ["c0", "c1", "c2", "c3", "x1"]
    assert re.findall(r"(\w+ -> \w+) \[color=blue", bare) == ["c0 -> c2", "c1 -> x1", "c3 -> x1"]


@pytest.mark.xdist_group("browser")
def test_the_page_draws_ranks_as_lanes(tmp_path):
    run("match", SKIPPED, "-o", tmp_path / "match.html")
    with chromium() as browser, opened(browser, tmp_path / "match.html") as page:
        assert page.locator("h1").text_content() == "Rank 1 skipped a call, in step 1."
        lanes = page.locator("section", has=page.get_by_role("heading", name="Exchanges around the first finding"))
        assert {f"Rank {rank}" for rank in range(4)} <= set(lanes.locator("svg text").all_text_contents())


def test_a_process_pool_gives_the_same_report():
    assert report("match", SKIPPED, "--jobs", "2") == report("match", SKIPPED, "--jobs", "1")


@pytest.mark.xdist_group("dask")
def test_a_dask_cluster_gives_the_same_report(tmp_path):
    distributed = pytest.importorskip("distributed")
    shutil.copytree(GLOO / "ddp_straggler", tmp_path / "run")
    (tmp_path / "run/fr_pickle/trace_1").write_bytes(b"")
    local = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **local) as cluster:
        result = report("match", tmp_path, "--scheduler", cluster.scheduler_address)
    assert findings(result) == [("late_rank", [2])]
    assert result == report("match", tmp_path, "--jobs", "1")


@pytest.mark.slow
def test_the_benchmark_finds_its_culprit():
    command = [sys.executable, ROOT / "benchmarks/match_scale.py", "--ranks", "16", "--calls", "30"]
    assert subprocess.check_output(command, text=True).count("Rank 10 passed another dtype") == 2
