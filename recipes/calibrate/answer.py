"""The head of the `calibrate` report: how much slower, where, and why."""

import pandas as pd

from msprof_cli.compare.figures import Figures
from msprof_cli.compare.sides import of_both
from msprof_cli.compare.why import PARTS
from msprof_cli.notices import problem_text
from msprof_cli.profile.coverage import mean_share
from msprof_cli.report.blocks import Block, Facts, Tone, Verdict
from msprof_cli.report.model import Report
from msprof_cli.rules.explanations import other_work, parts_text
from msprof_cli.rules.wording import SMALLEST_SHARE
from msprof_cli.trace.attribution import INFERRED
from msprof_cli.words import duration, percent

_MOSTLY_COVERED = 0.8
_MOST_NAMED = 3


def answer(figures: Figures, report: Report, places: "pd.Series[float]") -> list[Block]:
    """`places` is the difference in device time by module or by kernel category, the largest first."""
    unlike = other_work(figures)
    facts = {"Where": _where(figures, places), "Why": _why(figures, bool(unlike)), "Match": _matched(figures)}
    return [
        *([Verdict(unlike, "bad")] if unlike else []),
        _verdict(figures, report),
        Facts([(label, text) for label, text in facts.items() if text], leads=True),
    ]


def _verdict(figures: Figures, report: Report) -> Verdict:
    summary, unit = report.summary, figures.comparison.basis.unit

    def change(prefix: str) -> str:
        before, after = (duration(summary[name]) for name in of_both(f"{prefix}ns"))
        ratio = summary[f"{prefix}ratio"]
        return f"{before} to {after}" + ("" if ratio is None else f" ({ratio:.2f}x)")

    growth = (summary["wall_ratio"] or 1) - 1
    tone: Tone = "plain" if report.checks or abs(growth) < SMALLEST_SHARE else "bad" if growth > 0 else "good"
    text = f"Wall time {unit} goes from {change('wall_')}, and device time from {change('')}."
    if summary["wall_ratio"]:
        text = f"The candidate takes {_how_long(growth)}. {text}"
    if less := figures.less_work.notice:
        text, tone = f"{text} {problem_text(less)}", "plain" if tone == "good" else tone
    return Verdict(text, tone)


def _how_long(growth: float) -> str:
    if abs(growth) < SMALLEST_SHARE:
        return "about as long"
    if growth >= 1:
        return f"{growth + 1:,.1f} times as long"
    return f"{percent(growth)} longer" if growth > 0 else f"{percent(-growth)} less time"


def _where(figures: Figures, places: "pd.Series[float]") -> str:
    def largest(diffs: "pd.Series[float]") -> str:
        notable = diffs[diffs.abs() >= max(SMALLEST_SHARE * figures.mean["candidate_wall_ns"], 1)]
        return ", ".join(f"{name} {duration(ns, signed=True)}" for name, ns in notable.head(_MOST_NAMED).items())

    parts = {"Wall time": largest(figures.causes.set_index("cause")["diff_ns"]), "Device time": largest(places)}
    return " ".join(f"{what}: {text}." for what, text in parts.items() if text)


def _why(figures: Figures, is_other_work: bool) -> str:
    """Nothing where no work is known, or where the difference is too small to be worth explaining."""
    parts, step = figures.parts, figures.mean["candidate_ns"]
    if max(abs(parts[part]) for part in PARTS[:3]) < SMALLEST_SHARE * step or not step:
        return ""
    text = f"Of the difference in device time: {parts_text(parts)}."
    lost = figures.mean_modules["efficiency_ns"].clip(lower=0).sum()
    if is_other_work and figures.chips.are_comparable:
        text += " Efficiency changes with the work, so compare like with like before you count on it."
    elif lost >= SMALLEST_SHARE * step:
        text += f" {duration(lost)} could be won back, in the modules that use the chip less well than in the baseline."
    if not figures.chips.are_comparable:
        text += " To tell hardware from efficiency, give --chip and --baseline-chip."
    return text


def _matched(figures: Figures) -> str:
    summaries = figures.comparison.profiles
    if figures.matched_share is None:
        return "Neither side has time in modules."
    text = f"{percent(figures.matched_share)} of module time is matched."
    if (covered := min(mean_share(one, "module_share") for one in summaries)) < _MOSTLY_COVERED:
        text += f" Modules hold as little as {percent(covered)} of a side's device time."
    return text + " The modules are inferred." * (summaries[0].structure == INFERRED)
