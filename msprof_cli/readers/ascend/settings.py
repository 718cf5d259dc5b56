"""What torch_npu records about the job: its groups, and a few of its environment variables."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msprof_cli.errors import InputError
from msprof_cli.readers.formats import Source
from msprof_cli.readers.values import as_count, as_dict, as_ranks, as_text, parse_json, read_json

METADATA_PATHS = ("profiler_metadata.json", "../profiler_metadata.json")
# Only these reach a report, since an environment can hold secrets.
_VARIABLES = ("ASCEND_LAUNCH_BLOCKING", "ASCEND_GLOBAL_LOG_LEVEL", "PYTORCH_NPU_ALLOC_CONF", "TASK_QUEUE_ENABLE")
_LONGEST_VALUE = 200  # A real setting is far shorter, and a report should not repeat a page of junk.


def job_metadata(source: Source, stored: Mapping[str, str] | None = None) -> dict[str, Any]:
    """From the file beside the capture, and from the table of a database, where each value is JSON."""
    metadata = {}
    if file := source.companion(METADATA_PATHS[0]):
        with suppress(InputError):
            metadata = as_dict(read_json(file))
    for name in ("parallel_group_info", "ENV_VARIABLES", "distributed_args"):
        if stored and stored.get(name):
            with suppress(InputError):
                metadata[name] = parse_json(source.path, stored[name])
    return metadata


def settings_in(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    variables = as_dict(metadata.get("ENV_VARIABLES"))
    return tuple(
        f"{name}={(as_text(variables[name]) or '')[:_LONGEST_VALUE]}" for name in _VARIABLES if name in variables
    )


def stage_in(metadata: Mapping[str, Any]) -> int | None:
    """None in a job with no pipeline. Megatron gives the stages consecutive blocks of ranks."""
    for group in map(as_dict, as_dict(metadata.get("parallel_group_info")).values()):
        members = as_ranks(group.get("global_ranks"))
        if group.get("group_name") == "pp" and len(members) > 1 and "distributed_args" not in metadata:
            return as_count(group.get("group_rank"), 0)
    arguments = as_dict(metadata.get("distributed_args"))
    stages = as_count(arguments.get("pipeline_model_parallel_size"))
    rank, world = as_count(arguments.get("rank")), as_count(arguments.get("world_size"))
    return rank * stages // world if stages > 1 and 0 <= rank < world else None
