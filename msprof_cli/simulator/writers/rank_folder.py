"""The folder that torch_npu's profiler makes for a rank, and the notes that it leaves there."""

import json
from pathlib import Path
from typing import Any

from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.names import group_name, process_id

RANK_FOLDER = "simulated_{}_20260101000000000_ascend_pt"


def metadata_of(stretch: Stretch) -> dict[str, Any]:
    layout, rank = stretch.stage.job.layout, stretch.rank
    arguments = {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "data_parallel_size": layout.dp,
        "context_parallel_size": 1,
        "expert_model_parallel_size": layout.ep,
        "sequence_parallel": False,
        "rank": rank,
        "world_size": layout.ranks,
    }
    groups = {
        group_name(one): {"group_name": one.role, "group_rank": one.members.index(rank), "global_ranks": one.members}
        for one in stretch.communicators
    }
    return {"distributed_args": arguments, "parallel_group_info": groups}


def output_folder(root: Path, stretch: Stretch, export_type: str) -> Path:
    """Where the rank's files go. It is made, with its notes, for the rank's first steps."""
    folder = root / RANK_FOLDER.format(process_id(stretch.rank))
    output = folder / "ASCEND_PROFILER_OUTPUT"
    if stretch.is_first:
        output.mkdir(parents=True)
        common = {
            "activities": ["ProfilerActivity.CPU", "ProfilerActivity.NPU"],
            "schedule": {"wait": 0, "active": stretch.stage.job.steps, "warmup": 0, "repeat": 1, "skip_first": 0},
            **dict.fromkeys(("record_shapes", "profile_memory", "with_stack", "with_flops"), False),
            "with_modules": export_type == "text",
        }
        mstx = dict.fromkeys(("_mstx", "_msprof_tx"), export_type == "db")
        experimental = {"_profiler_level": "Level1", **mstx, "_export_type": [export_type]}
        config = {"common_config": common, "experimental_config": experimental}
        info = {"config": config, "rank_id": stretch.rank, "simulated": True}
        (folder / f"profiler_info_{stretch.rank}.json").write_text(json.dumps(info, indent=2) + "\n")
        (folder / "profiler_metadata.json").write_text(json.dumps(metadata_of(stretch)) + "\n")
    return output
