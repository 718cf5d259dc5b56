"""The head of the `calibrate` report: how much slower, where, and why."""

import pandas as pd

from msprof_cli.compare.breakdown import Breakdown
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.noise import noise_of
from msprof_cli.compare.samples import Sampler
from msprof_cli.compare.sides import of_both
from msprof_cli.compare.why import word_parts
from msprof_cli.findings import SMALLEST_SHARE
from msprof_cli.notices import problem_text
from msprof_cli.report.blocks import Block, Facts, Text, Tone, Verdict
from msprof_cli.report.model import Report
from msprof_cli.trace.marks import DECODE, PREFILL
from msprof_cli.trace.modules import INFERRED
from msprof_cli.words import counted, duration, percent

from ..serving import in_users_terms

# Where modules hold less of the device time, a high matched share would mislead by itself.
_MOSTLY_COVERED = 0.8
# A larger change is told as it is, however the steps scatter.
_MOST_CHANCE = 0.03
_COUNTING_WEIGHT = 1e-6
_FEWEST_FOR_NOISE = 3
_NO_SPEED = (
    "So the times below say nothing about speed. Capture whole steps of the same work on both sides, "
    "or pass --allow-different-work to compare them anyway."
)


def answer(breakdown: Breakdown, report: Report) -> list[Block]:
    comparison = breakdown.comparison
    blocks: list[Block] = [Verdict(str(comparison.other_work), "bad")] if comparison.other_work else []
    facts = {"Match": _matched(breakdown, report)}
    if comparison.speaks_of_speed:
        # A gate knows the noise better, and tells it itself.
        scatter = None if report.checks else _scatter(comparison)
        blocks.append(_verdict(comparison, report, scatter))
        facts = dict(_serving(comparison, report)) | {"Where": _where(breakdown), "Why": _why(breakdown)} | facts
        facts["Noise"] = "" if scatter is None else _noise(comparison, scatter)
    else:
        blocks.append(Text(_NO_SPEED))
    blocks.append(Facts([(label, text) for label, text in facts.items() if text], leads=True))
    return blocks


def _serving(comparison: Comparison, report: Report) -> list[tuple[str, str]]:
    """At the sizes that pair, in the baseline's mix."""
    mix, kinds = comparison.baseline.weights.mix, report.tables["kinds"].dropna(subset="wall_ratio")
    if mix is None or not comparison.has_like_wall or _holds_unrecorded_work(report):
        return []
    steps = comparison.baseline.profile.timeline.assign(weight=comparison.baseline.weights.steps["factor"])
    steps = steps[steps["weight"] > steps["weight"].max() * _COUNTING_WEIGHT][
        ["kind", "requests", "tokens", "weight"]
    ].merge(kinds, on="kind")
    steps[["requests", "tokens"]] = steps[["requests", "tokens"]].astype("Int64").replace(0, pd.NA)
    facts = in_users_terms(steps, of_both("wall_ns"))
    on_both = report.tables["kinds"].dropna(subset=of_both("ns"))
    unpaired = on_both["kind"][on_both["wall_ratio"].isna() & on_both["kind"].isin([DECODE, PREFILL])]
    return facts + [(kind.title(), "not compared: the sides have no size in common") for kind in unpaired]


def _holds_unrecorded_work(report: Report) -> bool:
    return any(given.code == "held_at_start" for given in report.notices)


def _verdict(comparison: Comparison, report: Report, scatter: float | None) -> Verdict:
    def change(prefix: str) -> str:
        times = " to ".join(duration(report.summary[name]) for name in of_both(f"{prefix}ns"))
        ratio = report.summary[f"{prefix}ratio"]
        return times if ratio is None else f"{times} ({ratio:.2f}x)"

    if not comparison.has_like_wall:
        return Verdict(f"Device time {comparison.basis.unit} goes from {change('')}.")
    text = f"Wall time {comparison.basis.unit} goes from {change('wall_')}, and device time from {change('')}."
    tone: Tone = "plain"
    if report.summary["wall_ratio"]:
        how_long, tone = _how_long(report.summary["wall_ratio"] - 1, _least_change(scatter))
        text = f"The candidate takes {how_long}. {text}"
    if comparison.less_work:
        text += f" {problem_text(comparison.less_work)}"
    if _holds_unrecorded_work(report):
        text = f"Device time {comparison.basis.unit} goes from {change('')}. Wall time goes from {change('wall_')}, "
        return Verdict(text + "but most likely includes work from before the recording, so it says little.")
    # A gate gives its own verdict, and less work is no gain in speed.
    if report.checks or (comparison.less_work and tone == "good"):
        tone = "plain"
    return Verdict(text, tone)


def _least_change(scatter: float | None) -> float:
    """A small change within the scatter of like steps could be that of any two runs."""
    return min(max(2 * (scatter or 0), SMALLEST_SHARE), _MOST_CHANCE)


def _scatter(comparison: Comparison) -> float | None:
    """The standard deviation of the wall times of like steps, as a share of them."""
    if not comparison.paired_kinds or not comparison.has_like_wall:
        return None
    samples = [Sampler(comparison, side).step("wall", comparison.paired_kinds) for side in comparison.sides]
    return float(noise_of(times for sample in samples for _, times in sample.kinds).variance ** 0.5)


def _noise(comparison: Comparison, scatter: float) -> str:
    counts = [side.profile.timeline.query("steady")["step"].nunique() for side in comparison.sides]
    steps = f"The sides have {counts[0]:,} and {counted(counts[1], 'step')}"
    if counts[0] == counts[1]:
        steps = f"Each side has {counted(counts[0], 'step')}"
    if min(counts) < _FEWEST_FOR_NOISE:
        return f"{steps}, too few to tell the noise."
    return f"{steps}. Like steps scatter by {percent(scatter)}." if scatter else f"{steps}."


def _how_long(growth: float, least: float) -> tuple[str, Tone]:
    if abs(growth) < least:
        return "about as long", "plain"
    if growth < 0:
        return f"{percent(-growth)} less time", "good"
    if growth < 1:
        return f"{percent(growth)} longer", "bad"
    return f"{growth + 1:,.1f} times as long", "bad"


def _where(breakdown: Breakdown) -> str:
    sentences = []
    for what, largest in (("Wall time", breakdown.largest_causes()), ("Device time", breakdown.largest_places())):
        if len(largest) and (what != "Wall time" or breakdown.comparison.has_like_wall):
            listed = ", ".join(f"{name} {duration(diff_ns, signed=True)}" for name, diff_ns in largest.items())
            sentences.append(f"{what}: {listed}.")
    return " ".join(sentences)


def _why(breakdown: Breakdown) -> str:
    if not breakdown.is_explained:
        return ""
    text = f"Of the difference in device time: {word_parts(breakdown.comparison.parts)}."
    if not breakdown.comparison.knows_chips:
        text += " To tell hardware from efficiency, run again with `--chip` and `--baseline-chip`."
    elif breakdown.comparison.other_work:
        text += " Efficiency changes with the work, so compare like with like before you count on it."
    elif breakdown.recoverable_ns:
        lost = duration(breakdown.recoverable_ns)
        text += f" {lost} of it could be won back, by using the chip as well as the baseline does."
    return text


def _matched(breakdown: Breakdown, report: Report) -> str:
    if report.summary["matched_share"] is None:
        return "Neither side has time in modules."
    text = f"{percent(report.summary['matched_share'])} of module time is matched."
    if min(breakdown.module_shares) < _MOSTLY_COVERED:
        text += f" Modules hold as little as {percent(min(breakdown.module_shares))} of a side's device time."
    if report.summary["structure"] == INFERRED:
        text += " The modules are inferred."
    return text
