"""The job's files, from ranks in text form."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from . import export
from .groups import COLLECTIVE, P2P, JobGroups
from .links import TOTAL, LinkKey, Traffic, add_traffic, is_sample, job_links, ratio
from .selection import Wanted
from .step_times import FIGURES, MegatronSizes, step_rows
from .text_reader import BANDWIDTH, SIZE, TIME, CallFigures, TextDigest, total_of

_Nested = dict[str, dict[str, dict[str, dict[Any, Any]]]]
"""By a group's captured ranks, step, name, and then rank or link."""


def write_text_files(
    folder: Path,
    ranks: Mapping[int, TextDigest],
    groups: JobGroups,
    sizes: MegatronSizes | None,
    wanted: Wanted,
    warnings: list[str],
) -> list[Path]:
    headings = ["Step", "Type", "Index", *FIGURES.values(), *(("DP Index", "PP Index", "TP Index") if sizes else ())]
    steps = step_rows({rank: own.steps for rank, own in ranks.items()}, groups.stages(), sizes)
    contents = {
        "cluster_step_trace_time.csv": export.csv_bytes(headings, steps) if steps else None,
        "communication_group.json": _json(_groups(groups)),
    }
    if wanted.calls:
        contents["cluster_communication.json"] = _json(_calls(ranks, groups))
    if wanted.links:
        links = job_links({rank: own.links for rank, own in ranks.items()}, groups, warnings)
        contents["cluster_communication_matrix.json"] = _json(_matrix(ranks, links, groups))
    return export.write_files(folder, contents)


def _json(content: Mapping[str, Any]) -> bytes | None:
    return msgspec.json.encode(content) if content else None


def _nested() -> _Nested:
    return defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))


def _labels(groups: JobGroups) -> dict[tuple[str, str], str]:
    return {use: str(tuple(ranks)) for use, ranks in groups.callers.items()}


def _groups(groups: JobGroups) -> dict[str, Any]:
    lists = {kind: [ranks for use, ranks in groups.callers.items() if use[0] == kind] for kind in (COLLECTIVE, P2P)}
    return {**lists, "comm_group_parallel_info": [row._asdict() for row in groups.mapping()]}


def _calls(ranks: Mapping[int, TextDigest], groups: JobGroups) -> _Nested:
    result, labels = _nested(), _labels(groups)
    totals = defaultdict(list)
    for rank, own in ranks.items():
        for bundle in own.calls:
            label = labels[bundle.kind, bundle.group]
            calls = result[label][bundle.step]
            for name, text in bundle.texts.items():
                calls[name][rank] = msgspec.Raw(text)
            totals[label, bundle.step, bundle.group, rank].append(bundle.total)
    for (label, step, group, rank), of_kinds in totals.items():
        total = of_kinds[0] if len(of_kinds) == 1 else total_of(msgspec.convert(of_kinds, list[CallFigures]))
        result[label][step][f"{TOTAL}@{group}"][rank] = total
    return result


def _matrix(ranks: Mapping[int, TextDigest], links: dict[LinkKey, Traffic], groups: JobGroups) -> _Nested:
    result, labels = _nested(), _labels(groups)
    # A statistic is listed even if none of its links can be placed.
    for step, kind, group, statistic in dict.fromkeys(key[:4] for own in ranks.values() for key, _ in own.links):
        result[labels[kind, group]][step][f"{statistic}@{group}"] = {}
    totals: dict[LinkKey, Traffic] = {}
    for (step, kind, group, statistic, source, target), traffic in links.items():
        label = labels[kind, group]
        result[label][step][f"{statistic}@{group}"][f"{source}-{target}"] = _link(*traffic)
        if not is_sample(statistic):
            add_traffic(totals, (step, label, group, TOTAL, source, target), traffic)
    for (step, label, group, _, source, target), traffic in totals.items():
        result[label][step][f"{TOTAL}@{group}"][f"{source}-{target}"] = _link(*traffic)
    return result


def _link(transport: str | None, call: str | None, size: float, time: float) -> dict[str, Any]:
    return {"Transport Type": transport, TIME: time, SIZE: size, "Op Name": call, BANDWIDTH: ratio(size, time)}
