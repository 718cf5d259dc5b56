"""What the rules take from the catalogue besides a message: whether a cost is a bound, and what to try."""

from typing import Any

import pandas as pd

from msprof_cli.catalogue import Phrase, look_up
from msprof_cli.findings import Cure, Finding
from msprof_cli.profile.weights import MeanStep

_PLACE_KEYS = ["module", "phase", "what"]
_WORK_KEYS = ["module", "phase", "kernel", "op", "shape", "flaw"]
LAUNCHING = ("launch_bound", "task_queue", "between_kernels")


def finding_at(kind: str, places: pd.DataFrame, cure: Cure | None, *evidence: Phrase, **figures: Any) -> Finding:
    """Each row of `places` has a module, a phase, `what` to say of it, and its part of the finding's `cost_ns`."""
    places = places[[*_PLACE_KEYS, "cost_ns"]].fillna({"what": ""})
    places = places.groupby(_PLACE_KEYS, as_index=False, sort=False).sum()
    cost_ns, is_bound = float(places["cost_ns"].sum()), look_up(kind).get("bound", False)
    finding = Finding(kind, figures=figures, cost_ns=cost_ns, cure=cure, is_bound=is_bound, places=places)
    finding.evidence += evidence
    return finding


def cure_of_work(kind: str, rows: pd.DataFrame, cause: str = "compute") -> Cure:
    """For rows of the details. Kernels that are fused into one also need fewer launches."""
    launches = LAUNCHING if kind.startswith("unfused") else ()
    return Cure((cause, *launches), rows[rows.columns.intersection([*_WORK_KEYS, "cost_ns"])])


def advice_for(kind: str, step: MeanStep) -> str:
    entry = look_up(kind)
    if step.is_replayed and "replayed" in entry:
        return str(entry["replayed"])
    return str(entry.get(step.vendor, entry["try"]))


def finding_row(finding: Finding, wall_ns: float) -> dict[str, Any]:
    """A finding in words, for the `findings` table."""
    evidence = [str(sentence) for sentence in (*finding.evidence, *finding.consequences)]
    message = finding.message
    if finding.kind == "late_rank" and not finding.certain:
        message = f"{message} {finding.doubt}"
    return vars(finding) | {
        "message": message.removesuffix("."),
        "evidence": evidence,
        "share": (finding.cost_ns or 0) / wall_ns,
    }
