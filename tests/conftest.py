import gc
import os

import pytest

# As the command does for itself. Each would otherwise cost the tests a tenth of their time, or more.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def no_tracebacks(monkeypatch):
    monkeypatch.delenv("MSPROF_CLI_DEBUG", raising=False)
