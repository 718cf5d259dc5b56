import importlib
from pathlib import Path

import pytest


@pytest.fixture
def jobs(monkeypatch):
    """`executor_jobs`, under a name by which a worker can import it too."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("executor_jobs")
