"""A finding for each of the largest differences that no known cause accounts for, from its work and its shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.counterparts import changed_shapes
from msprof_cli.compare.sides import difference, of_both
from msprof_cli.compare.why import PARTS, word_parts
from msprof_cli.findings import Cure, Finding
from msprof_cli.profile.roofline import MATRIX_CATEGORIES
from msprof_cli.rules.kernel_names import give_aways, in_words, padding, short
from msprof_cli.rules.symptoms import MOST_PLACES
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.tree import NO_MODULE_ID
from msprof_cli.words import duration

# Libraries differ by less than this factor on a shape that both are tuned for.
_MUCH_SLOWER = 1.5
_KIND_OF_PART = dict(zip(PARTS, ("more_work", "slower_chip", "less_efficient", "slower"), strict=True))
_CELL = ["node", "phase", "category"]


def cure_of_places(comparison: Comparison, places: pd.DataFrame, *other_causes: str) -> Cure:
    """Each place made as quick as in the baseline. It has node, phase and `diff_ns`, and maybe category and shape."""
    node_of = comparison.candidate.node_of
    rows = places[places["diff_ns"] > 0].merge(pd.DataFrame({"node": node_of, "module": range(len(node_of))}))
    # Several of the candidate's modules can stand for one of the baseline's.
    cost_ns = rows["diff_ns"] / rows.groupby("node")["module"].transform("nunique")
    keys = rows.columns.intersection(["module", "phase", "category", "shape"])
    return Cure(("compute", "copy", "transfer", *other_causes), rows[keys].assign(cost_ns=cost_ns))


def find_slow_shapes(comparison: Comparison) -> Iterator[Finding]:
    """Matrix shapes that take far longer for each call than the two chips' peaks account for."""
    rows = comparison.shapes
    if rows.empty or not comparison.knows_chips:
        return
    rows = rows[rows["category"].isin(MATRIX_CATEGORIES) & (rows["baseline_shape"] == rows["candidate_shape"])]
    rows = rows[(rows["baseline_flops"] > 0) & (rows["candidate_flops"] > 0) & (rows["baseline_ns"] > 0)]
    cells = comparison.mean_over_ranks(comparison.cells, _CELL, ["baseline_ns", "work_ns", "hardware_ns"])
    slowing = 1 + cells["hardware_ns"] / (cells["baseline_ns"] + cells["work_ns"])
    rows = rows.merge(cells[_CELL].assign(slowing=slowing.fillna(1)))
    expected_ns = rows["baseline_ns"] * rows["slowing"] * rows["candidate_flops"] / rows["baseline_flops"]
    rows = rows.assign(expected_ns=expected_ns, cost_ns=rows["candidate_ns"] - expected_ns)
    rows = rows[rows["candidate_ns"] > _MUCH_SLOWER * expected_ns]
    worst = rows.nlargest(MOST_PLACES, "cost_ns")
    by_cause: dict[object, Finding] = {}
    for label, row in zip(comparison.label_places(worst), worst.to_dict("records"), strict=True):
        place = {name: row[name] for name in _CELL} | {"shape": row["candidate_shape"], "diff_ns": row["cost_ns"]}
        shape = in_words(row["category"], row["candidate_shape"])
        tflops = [row[f"{side}_flops"] / row[f"{side}_ns"] / 1000 for side in SIDE_NAMES]
        finding = Finding(
            "slow_shape",
            figures={"category": row["category"], "shape": shape, "place": label},
            cost_ns=row["cost_ns"],
            cure=cure_of_places(comparison, pd.DataFrame([place])),
            path=comparison.nodes["path"][row["node"]],
            evidence=[phrase("slow_shape.rates", before=row["baseline_ns"], after=row["candidate_ns"], tflops=tflops)],
        )
        # On another chip, or with more calls, the cost is not the difference between the two times.
        if duration(row["expected_ns"]) != duration(row["baseline_ns"]):
            finding.evidence.append(phrase("slow_shape.expected", ns=row["expected_ns"]))
        kernels = [row[name] for name in of_both("kernel")]
        finding.evidence.append(phrase("kernel_name.both", before=short(kernels[0]), after=short(kernels[1])))
        finding.evidence += give_aways(kernels[1], comparison.candidate.mean_step.device, kernels[0])
        pads = list(padding(row["candidate_shape"])) if row["category"] == "matmul" else []
        if pads:
            finding.kind, finding.case = "misaligned", "slow_shape"
            finding.evidence += pads
        # One odd size, or one slow kernel, is one thing to mend, wherever it shows.
        cause = frozenset(pad.figures["side"] for pad in pads) or kernels[1]
        if cause in by_cause:
            _join(by_cause[cause], finding)
        else:
            by_cause[cause] = finding
    yield from by_cause.values()


def _join(first: Finding, other: Finding) -> None:
    assert first.cure and other.cure and first.cure.work is not None and other.cure.work is not None
    first.cost_ns = (first.cost_ns or 0) + (other.cost_ns or 0)
    first.cure = replace(first.cure, work=pd.concat([first.cure.work, other.cure.work]))
    first.evidence.append(phrase("slow_shape.likewise", ns=other.cost_ns, **other.figures))


def explain_largest_differences(comparison: Comparison, known: Sequence[Finding]) -> Iterator[Finding]:
    """A module is left out if the `known` findings account for half of its growth."""
    rows = comparison.mean_modules.dropna(subset=of_both("self_ns"))
    if comparison.compares_waits:
        rows = _without_waiting(rows)
    worst = rows[(rows["node"] != NO_MODULE_ID) & (rows["diff_ns"] > 0)].nlargest(MOST_PLACES, "diff_ns")
    of_slow_ranks_ns = sum((finding.cost_ns or 0) * len(finding.ranks) for finding in known) / len(comparison.ranks)
    # Ascend stores a convolution's filter in tiles, so its shapes read otherwise for the same work.
    shapes = changed_shapes(comparison.shapes, MATRIX_CATEGORIES)
    shapes = shapes[(shapes["category"] != "convolution") | (shapes["baseline_flops"] != shapes["candidate_flops"])]
    for label, row in zip(comparison.label_places(worst), worst.to_dict("records"), strict=True):
        path = comparison.nodes["path"][row["node"]]
        causes = [finding for finding in known if _shows_in(comparison, finding, row["node"])]
        if sum(cause.cost_ns or 0 for cause in causes) + of_slow_ranks_ns >= row["diff_ns"] / 2:
            continue
        before, after = row["baseline_self_ns"], row["candidate_self_ns"]
        evidence = [phrase("grown_place.parts", before=before, after=after, parts=word_parts(row))]
        changed = shapes[(shapes["node"] == row["node"]) & (shapes["phase"] == row["phase"])]
        evidence += [phrase("grown_place.shape", row=shape) for shape in changed.head(1).itertuples()]
        evidence += _heaviest_kernels(comparison, row["node"], row["phase"])
        kind = _KIND_OF_PART[max(PARTS, key=lambda part: row[part])]
        figures = {"place": label} | {part: row[part] for part in PARTS}
        cure = cure_of_places(comparison, pd.DataFrame([row])[["node", "phase", "diff_ns"]])
        yield Finding(kind, figures=figures, cost_ns=row["diff_ns"], cure=cure, path=path, evidence=evidence)


def _shows_in(comparison: Comparison, finding: Finding, node: int) -> bool:
    work = finding.cure.work if finding.cure and finding.kind in ("slow_shape", "misaligned") else None
    if work is not None:
        return bool((comparison.candidate.node_of[work["module"]] == node).any())
    return bool(finding.path == comparison.nodes["path"][node] and finding.kind != "host_bound")


def _heaviest_kernels(comparison: Comparison, node: int, phase: str) -> Iterator[Phrase]:
    here = [
        side.details[(side.details["node"] == node) & (side.details["phase"] == phase)] for side in comparison.sides
    ]
    if all(len(rows) for rows in here):
        before, after = (str(rows.groupby("kernel")["total_ns"].sum().idxmax()) for rows in here)
        if before == after:
            yield phrase("kernel_name.same", kernel=short(after))
        else:
            yield phrase("kernel_name.both", before=short(before), after=short(after))
        yield from give_aways(after, comparison.candidate.mean_step.device, before)


def _without_waiting(modules: pd.DataFrame) -> pd.DataFrame:
    """A module is not to blame for the time that its collectives spend waiting for a late rank."""
    rows = modules.copy()
    for side in SIDE_NAMES:
        rows[f"{side}_self_ns"] -= rows[f"{side}_peer_wait_ns"]
    for figure in ("diff_ns", "unexplained_ns"):
        rows[figure] -= difference(rows, "peer_wait_ns")
    return rows
