"""Explain and guard the speed of PyTorch models moved from NVIDIA GPUs to Ascend NPUs.

Nothing is imported here: training jobs load `msprof_cli.capture` with only torch installed.
"""

__version__ = "0.1.0"
