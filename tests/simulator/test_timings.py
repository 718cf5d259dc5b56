"""Tables of measured times, for check and fit."""

import pytest

from msprof_cli.recipes.simulate.timings import read_timings
from support import public, report, run

HEADER = "op,dtype,m,n,k,batch,query_length,kv_length,heads,kv_heads,head_size,experts,top_k,time_us"
ROWS = [
    "matmul,bf16,1000,2048,512,,,,,,,,,1234.5",
    "matmul,int8,16,2048,512,,,,,,,,,20",
    "attention,bf16,,,,2,256,256,8,2,64,,,60",
    "attention,bf16,,,,2,1,256,8,2,64,,,50",
    "moe,bf16,1,128,256,,,,,,,16,2,90",
]
TEXT = "\n".join([HEADER, *ROWS]) + "\n"


def saved(folder, text):
    path = folder / "times.csv"
    path.write_bytes(text.encode())
    return path


def test_each_row_has_the_work_of_its_op(tmp_path):
    found = [
        (row.demand.family, row.demand.flops, row.demand.moved_bytes) for row in read_timings(saved(tmp_path, TEXT))
    ]
    keys_and_values = 2 * 2 * (2 * 256 * 2 * 64)
    assert found == [
        ("matmul", 2 * 1000 * 2048 * 512, 2 * (1000 * 512 + 512 * 2048 + 1000 * 2048)),
        ("int8_matmul", 2 * 16 * 2048 * 512, 16 * 512 + 512 * 2048 + 2 * 16 * 2048),
        ("attention", 4 * (2 * 8 * 256 * 256 * 64) / 2, keys_and_values + 2 * 2 * (2 * 256 * 8 * 64)),
        ("decode_attention", 4 * (2 * 8 * 256 * 64), keys_and_values + 2 * 2 * (2 * 8 * 64)),
        # One token picks two experts, and each has three matrices.
        ("moe", 2 * 3 * 2 * 128 * 256, 2 * 3 * 2 * 128 * 256),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy times\r\n\r\n" + TEXT.upper().replace("\n", "\r\n\r\n"),
        TEXT.replace("1000", '"1,000"').replace("2048", '"2,048"').replace("1234.5", '"1,234.5"'),
        TEXT.replace(",", ";").replace("1000", "1.000").replace("2048", "2.048").replace("1234.5", "1.234,5"),
        TEXT.replace("512", "512.000").replace("bf16", "bfloat16").replace(",", "\t"),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, text):
    assert read_timings(saved(tmp_path, text)) == read_timings(saved(tmp_path, TEXT))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("conv,bf16,1,1,1,,,,,,,,,5", "op must be one of"),
        ("matmul,int4,1,1,1,,,,,,,,,5", "dtype must be one of"),
        ("matmul,bf16,1,,1,,,,,,,,,5", "n must be a whole number"),
        ("matmul,bf16,1.5,1,1,,,,,,,,,5", "m must be a whole number"),
        ("matmul,bf16,1,1,1,,,,,,,,,-5", "time_us must be"),
        ("moe,bf16,1,1,1,,,,,,,4,8,5", "top_k must be at most experts"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    table = saved(tmp_path, f"{TEXT}\n{row}\n")
    assert f"in line 8, {cause}" in run("simulate", "check", table, "--chip", "910B2", status=3).stderr


def test_a_fit_to_decodes_carries_over_to_a_model(tmp_path):
    def attention_ns(chip):
        options = "--mode", "decode", "--layers", 1, "--steps", 1, "--tp", 1, "--noise", 0
        rows = report("simulate", "model", "--chip", chip, *options)["tables"]["modules"]
        return next(row["self_ns"] for row in rows if row["path"].endswith("/Attention"))

    table = saved(tmp_path, HEADER + "\nattention,bf16,,,,1,1,2048,32,8,128,,,300" * 10 + "\n")
    run("simulate", "fit", table, "--chip", "910B2", "-o", tmp_path / "fitted.toml")
    assert attention_ns("910B2") < 100_000
    assert attention_ns(tmp_path / "fitted.toml") == pytest.approx(300_000, rel=0.05)


def test_the_shipped_figures_suit_the_published_table():
    families = report("simulate", "check", public("timings_910b.csv"), "--chip", "910B2")["tables"]["families"]
    assert (len(families), sum(row["kernels"] for row in families)) == (5, 932)
    assert all(row["mean_abs_error"] < 0.11 and 0.75 < row["in_range_share"] < 0.9 for row in families)
