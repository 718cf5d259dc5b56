"""The registry, with all its rules loaded."""

from msprof_cli.findings import Finding

from . import communication, host, kernels  # noqa: F401
from .profile import StepProfile, rule


def symptoms(profile: StepProfile) -> list[Finding]:
    """Of any size. Each kind comes once."""
    return rule.apply(profile)
