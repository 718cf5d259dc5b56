"""The package is described in pyproject.toml. This file only chooses where it is built."""

from tempfile import TemporaryDirectory

from setuptools import setup

# setuptools never empties build/, so files that an earlier `pip install .` left there would end up in the wheel.
with TemporaryDirectory() as build_folder:
    setup(options={"build": {"build_base": build_folder}})
