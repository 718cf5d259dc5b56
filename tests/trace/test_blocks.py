"""The batches, blocks and windows of large ranks, made so tiny that small files cross many of their edges."""

import json

import numpy as np
import pytest

import msprof_cli
from msprof_cli.arrays import group
from msprof_cli.columns import GrowingColumn, Names, concat_names
from support import SAMPLES


@pytest.mark.parametrize("profile", ["pair/gpu.sqlite", "pair/npu", "demo/gpu", "demo/npu"])
@pytest.mark.sweep(1)
def test_the_size_of_the_pieces_changes_no_figure(profile, monkeypatch, tmp_path):
    def report():
        msprof_cli.write(msprof_cli.modules(SAMPLES / profile, jobs=1), tmp_path / "report.json")
        return json.loads((tmp_path / "report.json").read_text())

    whole = report()
    monkeypatch.setattr("msprof_cli.readers.sqlite._ARROW_FROM_BYTES", 0)
    monkeypatch.setattr("msprof_cli.readers.sqlite._BATCH_ROWS", 101)
    monkeypatch.setattr("msprof_cli.arrays._BLOCK_ROWS", 37)
    monkeypatch.setattr("msprof_cli.trace.ops._WINDOW_ROWS", 20)
    assert report() == whole


@pytest.mark.parametrize("seed", range(30))
def test_a_column_holds_what_was_appended(seed):
    rng = np.random.default_rng(seed)
    parts = []
    for kind in rng.choice([np.int8, np.int32, np.int64], 6):
        length = rng.integers(4)
        parts.append(
            np.full(length, 7, kind)
            if rng.random() < 0.7
            else rng.integers(np.iinfo(kind).max, size=length, dtype=kind)
        )
    column = GrowingColumn()
    for part in parts:
        column.append(part)
    assert column.finished().tolist() == np.concatenate(parts).tolist()
    assert column.finished().dtype == np.concatenate(parts).dtype


def test_names_outgrow_their_narrow_codes():
    parts = [[None, "a"], [f"n{n}" for n in range(200)], [f"m{n}" for n in range(40_000)], ["a"]]
    joined = concat_names(map(Names.of, parts))
    assert joined.values().tolist() == [name for part in parts for name in part]


@pytest.mark.parametrize("values", [[-1, 0, 1], [-(2**63), 5, 2**63 - 1]])
def test_groups_are_numbered_in_order_of_appearance(values, monkeypatch):
    monkeypatch.setattr("msprof_cli.arrays._BLOCK_ROWS", 7)
    columns = np.random.default_rng(0).choice(values, (3, 200))
    rows = list(map(tuple, columns.T))
    distinct = list(dict.fromkeys(rows))
    numbers, first = group(*columns)
    assert numbers.tolist() == list(map(distinct.index, rows))
    assert first.tolist() == list(map(rows.index, distinct))
