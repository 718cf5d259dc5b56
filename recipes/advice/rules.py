"""The registry, with all its rules loaded."""

from msprof_cli.findings import Finding

from . import communication, host, kernels  # noqa: F401
from .profile import StepProfile, compared_rule, rule
from .wording import is_compared


def symptoms(profile: StepProfile) -> list[Finding]:
    """Of any size. Each kind comes once."""
    return rule.apply(profile) + compared_rule.apply(profile)


def compared_symptoms(profile: StepProfile) -> list[Finding]:
    """Those whose growth `calibrate` reports."""
    return [one for one in compared_rule.apply(profile) if is_compared(one.kind)]
