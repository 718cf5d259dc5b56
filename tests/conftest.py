import pytest


@pytest.fixture(autouse=True)
def no_tracebacks(monkeypatch):
    monkeypatch.delenv("MSPROF_CLI_DEBUG", raising=False)
