"""The registry, with all its rules loaded."""

from msprof_cli.findings import Finding
from msprof_cli.profile.mean_step import MeanStep
from msprof_cli.rules import (
    communication,  # noqa: F401
    host,  # noqa: F401
    kernels,  # noqa: F401
)
from msprof_cli.rules.wording import compared_rule, is_compared, rule


def symptoms(profile: MeanStep) -> list[Finding]:
    """Of any size. Each kind comes once."""
    return rule.apply(profile) + compared_rule.apply(profile)


def compared_symptoms(profile: MeanStep) -> list[Finding]:
    """Those whose growth `calibrate` reports."""
    return [one for one in compared_rule.apply(profile) if is_compared(one.kind)]
