"""What the strips of a typical step leave out."""

import numpy as np
import pandas as pd

from msprof_cli.report.blocks import Strips
from msprof_cli.report.html.strips import strips
from support import run
from support.scene import flat
from support.scene_files import nsys


def test_short_spans_are_joined_and_keep_their_time():
    starts = np.arange(20_000) * 10
    rows = pd.DataFrame({"start": [*starts, 200_000], "end": [*(starts + 7), 300_000], "name": "short"})
    rows.loc[20_000, "name"] = "long"
    rows = rows.assign(strip="side", track="kernels", level=0, tone="compute", key=-1)
    widget = strips(Strips("", rows, pd.DataFrame({"key": []}), []), most=500)
    lengths = widget.data["spans"]["length"]
    assert 100 < len(lengths) <= 500 and sum(lengths) == 20_000 * 7 + 100_000
    assert lengths[-1] == 100_000 and "long" in widget.data["names"] and "of 20,001 spans" in widget.note


def test_of_many_ranks_the_odd_one_is_drawn_and_a_stored_side_is_not(tmp_path):
    profile = nsys(tmp_path / "job", *(flat(steps=1, MLP=900 if rank == 3 else 100) for rank in range(5)))
    stored, page = tmp_path / "stored.json", tmp_path / "r.html"
    run("modules", profile, "--jobs", 1, "-o", stored, "-o", page)
    assert "The profile shows ranks 0, 3 of 5." in page.read_text(encoding="utf-8")
    run("modules", stored, "-o", page)
    assert "typical step is not drawn: it is a stored report" in page.read_text(encoding="utf-8")
