"""The modes of msprof-analyze that we have, and our nearest command for the others."""

from collections.abc import Sequence

from msprof_cli.errors import UsageError

CALIBRATE = "calibrate_npu_gpu"
MODULE_STATISTIC = "module_statistic"

_NEAREST = {
    "match DIR": (
        "all communication_bottleneck communication_group_map communication_matrix communication_matrix_sum "
        "communication_time communication_time_sum hccl_sum mstx2commop p2p_pairing pp_chart slow_link slow_rank"
    ),
    "modules DIR --table timeline": "cluster_time_summary computational_op_masking free_analysis",
    "modules DIR --table kernels": "compute_op_sum export_summary operator_mfu",
    "modules DIR": "cann_api_sum ep_load_balance freq_analysis mstx_sum",
    "calibrate --baseline BASELINE DIR": "cluster_compare_baseline cluster_time_compare_summary",
}


def check_supported(mode: str, export_type: str, other_arguments: Sequence[str]) -> None:
    if mode not in (CALIBRATE, MODULE_STATISTIC):
        nearest = next((command for command, modes in _NEAREST.items() if mode in modes.split()), "modules DIR")
        raise UsageError(
            f"There is no mode {mode!r} here: -m takes {CALIBRATE} or {MODULE_STATISTIC}.\n"
            f"The nearest command is `msprof-cli {nearest}`."
        )
    if export_type not in ("db", "text"):
        nearest = "calibrate --baseline BASELINE DIR" if mode == CALIBRATE else "modules DIR"
        raise UsageError(
            f"There is no export type {export_type!r} here: --export_type takes db or text.\n"
            f"The nearest command is `msprof-cli {nearest} -o report.html`."
        )
    if other_arguments:
        raise UsageError(f"`cluster` does not take {other_arguments[0]!r}.\nSee `msprof-cli cluster --help`.")
