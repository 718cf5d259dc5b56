"""What we tell a user whose `.nsys-rep` cannot be exported. The stand-in fails as nsys 2026.1 does."""

import pytest

from support import run


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (path := tmp_path / "run.nsys-rep").write_bytes(b"NVIDIA")
    return path


def test_the_command_that_we_print_replaces_an_earlier_export(path):
    assert "--force-overwrite" not in run("modules", path, status=3).stderr
    path.with_suffix(".sqlite").touch()
    assert "--force-overwrite true" in run("modules", path, status=3).stderr


def test_a_report_that_is_cut_short_is_not_blamed_on_the_version_alone(path):
    said = "Exportation error: Section Table Reference magic number mismatch."
    (program := path.with_name("nsys")).write_text(f"#!/bin/sh\necho '{said}' >&2\nexit 1\n")
    program.chmod(0o755)
    shown = run("modules", path, status=3).stderr
    assert said in shown
    assert "cut short" in shown
