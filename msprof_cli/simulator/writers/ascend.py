"""A database for each Ascend rank, as torch_npu's profiler leaves it."""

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
from msprof_cli.simulator.writers.names import EPOCH_NS
from msprof_cli.simulator.writers.rank_folder import groups_of, metadata_of, output_folder
from msprof_cli.simulator.writers.text import joined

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
        output, groups = output_folder(self._folder, self._job, stretch, "db"), groups_of(self._job, stretch)
        group_ids = len(self._strings.ids) + np.arange(len(groups))
        step_names = schema.FRAMEWORK_STRINGS + len(self._framework.ids) + stretch.steps
        with appending(output / f"ascend_pytorch_profiler_{stretch.rank}.db") as tables:
            if stretch.is_first:
                self._write_description(tables, stretch.rank, metadata_of(self._job, stretch))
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
            if stretch.is_last:
                end = stretch.host_times([stretch.stage.program.spans["end"].iloc[0]]).max() + _AFTER_LAST_STEP_NS
                tables.insert(schema.SESSION_TIME_INFO, startTimeNs=EPOCH_NS, endTimeNs=EPOCH_NS + end)

    def _write_description(self, tables: Tables, rank: int, metadata: dict[str, Any]) -> None:
        facts = {f"SCHEMA_VERSION{part}": value for part, value in _VERSION.items()} | dict([SIMULATED])
        facts |= {key: json.dumps(value) for key, value in metadata.items()}
        device = self._job.device(rank)
        server = rank // self._job.fabric.server_size if rank else 0
        tables.insert(schema.META_DATA, name=list(facts), value=list(facts.values()))
        tables.insert(schema.NPU_INFO, id=device, name=[schema.NPU_NAMES[self._job.chip.family]])
        tables.insert(schema.HOST_INFO, hostUid=[str(server + 1)], hostName=[f"simulated-{server}"])
        tables.insert(schema.RANK_DEVICE_MAP, rankId=rank, deviceId=device)
        for table, values in schema.ENUMS.items():
            tables.insert(table, id=list(values.values()), name=list(values))
