"""Findings in the words of advice.toml."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import pandas as pd

from msprof_cli.findings import Finding, Rules
from msprof_cli.profile.mean_step import MeanStep

PLACE_COLUMNS = ["module", "phase", "what", "cost_ns"]
SMALLEST_SHARE = 0.01

rule: Rules[MeanStep] = Rules()
compared_rule: Rules[MeanStep] = Rules()


@cache
def _kinds() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files("msprof_cli.catalogue").joinpath("advice.toml").read_text("utf-8"))


def finding(kind: str, places: pd.DataFrame, *evidence: str, **words: object) -> Finding:
    places = places[PLACE_COLUMNS].fillna({"what": ""})
    places = places.groupby(PLACE_COLUMNS[:3], as_index=False, sort=False).sum()
    return Finding(
        kind,
        [],
        _kinds()[kind]["says"].format(**words),
        cost_ns=float(places["cost_ns"].sum()),
        is_bound=_kinds()[kind].get("bound", False),
        evidence=list(evidence),
        places=places,
    )


def least_share(kind: str) -> float:
    """Of the step. Some of a thing is in every healthy capture, so it takes more to be worth a word."""
    return float(_kinds()[kind].get("least", SMALLEST_SHARE))


def is_compared(kind: str) -> bool:
    return bool(_kinds()[kind].get("compared"))


def advice_for(kind: str, profile: MeanStep) -> str:
    entry = _kinds()[kind]
    variants = ["replayed"] * profile.is_replayed + [profile.vendor, "try"]
    return str(next(entry[variant] for variant in variants if variant in entry))


def source_of(kind: str) -> str:
    return str(_kinds()[kind]["source"])
