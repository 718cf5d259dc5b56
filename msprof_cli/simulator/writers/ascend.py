"""A folder for each rank, as torch_npu's profiler leaves it."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from msprof_cli.simulator.workload.job import Job
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers import ascend_schema as schema
from msprof_cli.simulator.writers.ascend_device import DeviceRows
from msprof_cli.simulator.writers.ascend_host import HostRows
from msprof_cli.simulator.writers.database import SIMULATED, Strings, Tables, appending
from msprof_cli.simulator.writers.names import EPOCH_NS, group_name, process_id
from msprof_cli.simulator.writers.text import joined

RANK_FOLDER = "simulated_{}_20260101000000000_ascend_pt"
_VERSION = {"": "1.0.0", "_MAJOR": "1", "_MINOR": "0", "_MICRO": "0"}
_AFTER_LAST_STEP_NS = 1000


class AscendWriter:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder = job, folder
        # Every rank has these strings. Those of its groups, calls and steps follow them.
        self._strings, self._framework = Strings(), Strings(schema.FRAMEWORK_STRINGS)
        self._rows = {
            stage: (HostRows(stage, self._strings, self._framework), DeviceRows(job, stage, self._strings))
            for stage in job.stages
        }

    def write(self, stretch: Stretch) -> None:
        rank, is_first = stretch.rank, stretch.steps[0, 0] == 0
        output = self._folder / RANK_FOLDER.format(process_id(rank)) / "ASCEND_PROFILER_OUTPUT"
        groups = self._groups(stretch)
        group_ids = len(self._strings.ids) + np.arange(len(groups))
        step_names = schema.FRAMEWORK_STRINGS + len(self._framework.ids) + stretch.steps
        if is_first:
            output.mkdir(parents=True)
            self._write_json(output.parent, rank, groups)
        with appending(output / f"ascend_pytorch_profiler_{rank}.db") as tables:
            if is_first:
                self._write_description(tables, rank, groups)
                ids = self._strings.ids, dict(zip(groups, group_ids.tolist(), strict=True)), self._framework.ids
                tables.insert(
                    schema.STRING_IDS,
                    id=[i for part in ids for i in part.values()],
                    value=[text for part in ids for text in part],
                )
            tables.insert(
                schema.STRING_IDS, id=step_names, value=joined(step_names.shape, "ProfilerStep#", stretch.steps)
            )
            host, device = self._rows[stretch.stage]
            host.write(tables, stretch, step_names)
            device.write(tables, stretch, group_ids, len(self._strings.ids) + len(groups))
            if stretch.steps[-1, 0] == self._job.steps - 1:
                end = stretch.host_times([stretch.stage.program.spans["end"].iloc[0]]).max() + _AFTER_LAST_STEP_NS
                tables.insert(schema.SESSION_TIME_INFO, startTimeNs=EPOCH_NS, endTimeNs=EPOCH_NS + end)

    def _groups(self, stretch: Stretch) -> dict[str, Any]:
        communicators = (self._job.layout.communicator(group, stretch.rank) for group in stretch.stage.groups)
        return {
            group_name(each): {
                "group_name": each.role,
                "group_rank": each.members.index(stretch.rank),
                "global_ranks": each.members,
            }
            for each in communicators
        }

    def _metadata(self, rank: int, groups: dict[str, Any]) -> dict[str, Any]:
        layout = self._job.layout
        sizes = {
            "tensor_model_parallel_size": layout.tp,
            "pipeline_model_parallel_size": layout.pp,
            "data_parallel_size": layout.dp,
            "context_parallel_size": 1,
            "expert_model_parallel_size": 1,
            "sequence_parallel": False,
        }
        return {"distributed_args": sizes | {"rank": rank, "world_size": layout.ranks}, "parallel_group_info": groups}

    def _write_json(self, folder: Path, rank: int, groups: dict[str, Any]) -> None:
        common = {
            "activities": ["ProfilerActivity.CPU", "ProfilerActivity.NPU"],
            "schedule": {"wait": 0, "active": self._job.steps, "warmup": 0, "repeat": 1, "skip_first": 0},
            **dict.fromkeys(("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules"), False),
        }
        experimental = {"_profiler_level": "Level1", "_mstx": True, "_msprof_tx": True, "_export_type": ["db"]}
        info = {
            "config": {"common_config": common, "experimental_config": experimental},
            "rank_id": rank,
            "simulated": True,
        }
        (folder / f"profiler_info_{rank}.json").write_text(json.dumps(info, indent=2) + "\n")
        (folder / "profiler_metadata.json").write_text(json.dumps(self._metadata(rank, groups)) + "\n")

    def _write_description(self, tables: Tables, rank: int, groups: dict[str, Any]) -> None:
        facts = {f"SCHEMA_VERSION{part}": value for part, value in _VERSION.items()} | dict([SIMULATED])
        facts |= {key: json.dumps(value) for key, value in self._metadata(rank, groups).items()}
        device = self._job.device(rank)
        server = rank // self._job.fabric.server_size if rank else 0
        tables.insert(schema.META_DATA, name=list(facts), value=list(facts.values()))
        tables.insert(schema.NPU_INFO, id=device, name=[schema.NPU_NAMES[self._job.chip.family]])
        tables.insert(schema.HOST_INFO, hostUid=[str(server + 1)], hostName=[f"simulated-{server}"])
        tables.insert(schema.RANK_DEVICE_MAP, rankId=rank, deviceId=device)
        for table, values in schema.ENUMS.items():
            tables.insert(table, id=list(values.values()), name=list(values))
