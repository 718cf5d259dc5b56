"""A database for each Ascend rank, as torch_npu's profiler leaves it."""

import json
from pathlib import Path

from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.ascend_device import DeviceRows
from msprof_cli.simulator.writers.ascend_host import HostRows
from msprof_cli.simulator.writers.database import SIMULATED, StringPool, Tables, appending
from msprof_cli.simulator.writers.names import ENUMS, EPOCH_NS, NAMES, group_name
from msprof_cli.simulator.writers.rank_folder import metadata_of, output_folder
from msprof_cli.simulator.writers.text import joined
from msprof_cli.trace.kernels.formulas import CUBE_FLOPS_A_CYCLE

_VERSION = {"": "1.0.0", "_MAJOR": "1", "_MINOR": "0", "_MICRO": "0"}
_AFTER_LAST_STEP_NS = 1000
_FIRST_FRAMEWORK_STRING = 2**28


class AscendWriter:
    def __init__(self, job: SimulatedJob, folder: Path) -> None:
        self._job, self._folder = job, folder
        # Every rank has these strings. The ids of its own groups, calls and steps follow them.
        self._strings, self._framework = StringPool(), StringPool(_FIRST_FRAMEWORK_STRING)
        self._rows = {
            (stage, at): (HostRows(program, self._strings, self._framework), DeviceRows(stage, program, self._strings))
            for stage in job.stages
            for at, program in enumerate(stage.variants)
        }
        self._replays = job.replay and HostRows(job.replay, self._strings, self._framework, replays=True)

    def write(self, stretch: Stretch) -> None:
        path = output_folder(self._folder, stretch, "db") / f"ascend_pytorch_profiler_{stretch.rank}.db"
        groups = StringPool(self._strings.next_id)
        group_ids = groups.of(map(group_name, stretch.communicators))
        step_ids = self._framework.next_id + stretch.steps
        host, device = self._rows[stretch.stage, stretch.stage.variant_of[stretch.rank]]
        with appending(path, "ascend_tables") as tables:
            if stretch.is_first:
                self._write_description(tables, stretch)
                for pool in (self._strings, groups, self._framework):
                    pool.write(tables, "STRING_IDS")
            tables.insert("STRING_IDS", id=step_ids, value=joined(step_ids.shape, "ProfilerStep#", stretch.steps))
            for part in stretch.on_host:
                (self._replays if self._replays and part.is_replay else host).write(tables, part, step_ids)
            device.write(tables, stretch, group_ids, groups.next_id)
            if stretch.is_last:
                end = stretch.finish.max() + _AFTER_LAST_STEP_NS
                tables.insert("SESSION_TIME_INFO", startTimeNs=EPOCH_NS, endTimeNs=EPOCH_NS + end)

    def _write_description(self, tables: Tables, stretch: Stretch) -> None:
        facts = {f"SCHEMA_VERSION{part}": value for part, value in _VERSION.items()} | SIMULATED
        facts |= {key: json.dumps(value) for key, value in metadata_of(stretch).items()}
        server, device = self._job.place(stretch.rank)
        tables.insert("META_DATA", name=list(facts), value=list(facts.values()))
        chip = self._job.chip
        tables.insert("NPU_INFO", id=device, name=[NAMES["npus"][chip.family]])
        if chip.family in ("A2", "A3"):
            mhz = chip["hardware.matrix_tflops_fp16"] * 1e6 / (chip["hardware.matrix_cores"] * CUBE_FLOPS_A_CYCLE)
            tables.insert("AICORE_FREQ", deviceId=device, timestampNs=[EPOCH_NS], freq=[round(mhz)])
        tables.insert("HOST_INFO", hostUid=[str(server + 1)], hostName=[f"simulated-{server}"])
        tables.insert("RANK_DEVICE_MAP", rankId=stretch.rank, deviceId=device)
        for table, values in ENUMS.items():
            tables.insert(table, id=list(values.values()), name=list(values))
