import gc
import os
from collections import defaultdict

import pytest

# As the command does for itself. Each would otherwise cost the tests a tenth of their time, or more.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="Run the `slow` tests, and every case of a `sweep`.")


def pytest_collection_modifyitems(config, items):
    """Of a long sweep, keep as many cases as its mark says, spread evenly from the first."""
    if config.getoption("--all-cases"):
        return
    sweeps = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sweep"):
            sweeps[item.function, mark.args[0]].append(item)
    left_out = {item for item in items if item.get_closest_marker("slow")}
    for (_, count), cases in sweeps.items():
        kept = {cases[n * (len(cases) - 1) // max(count - 1, 1)] for n in range(count)}
        left_out |= set(cases) - kept
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def no_tracebacks(monkeypatch):
    monkeypatch.delenv("MSPROF_CLI_DEBUG", raising=False)
