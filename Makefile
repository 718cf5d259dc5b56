# Each target sets up what it needs in $(VENV). Only Python 3.11 or later and make are required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PEER := .bench/peer
RELEASE := .bench/release-6b8d448

# The tests start hundreds of processes. Without cached bytecode each would compile pandas again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint fuzz bench check-peer check-wheel reference

PAGE := build/demo.html
demo: $(VENV)/.core
	$(BIN)/msprof-cli calibrate --baseline samples/demo/gpu samples/demo/npu
	@mkdir -p $(dir $(PAGE))
	@printf '\n\nNext, a server whose largest batch has no graph.\n'
	$(BIN)/msprof-cli simulate serve $(dir $(PAGE))serving.json --chip H100 --layers 8 --prompt 128 --graph-up-to 8 --overwrite
	$(BIN)/msprof-cli advise $(dir $(PAGE))serving.json
	@printf '\n\nLast, decoding. The GPU replays a graph and has no marks; the NPU launches each op.\n'
	$(BIN)/msprof-cli calibrate --baseline samples/decode/gpu samples/decode/npu --top 5 -o $(PAGE)
	@printf '\nOpen that comparison in a browser: %s\n' '$(abspath $(PAGE))'

PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
test: $(VENV)/.test
	$(PYTEST)

test-all: $(VENV)/.test
	$(PYTEST) --all-cases

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict msprof_cli recipes

MUTATIONS ?= 12000
fuzz: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m support.fuzz $(MUTATIONS)
	MUTATIONS=300 $(BIN)/python -m pytest tests/simulator/test_mutated_inputs.py

bench: $(VENV)/.test $(PEER)/.installed $(RELEASE)
	$(BIN)/python -m benchmarks --peer $(PEER)/bin/msprof-analyze --release $(RELEASE) $(CASES)

check-peer: $(VENV)/.core $(PEER)/.installed
	PYTHONPATH=. $(BIN)/python tests/simulator/check_with_peer.py $(PEER)/bin/msprof-analyze

check-wheel:
	$(PYTHON) tests/check_wheel.py

reference: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m support.reference > docs/reference.md
	PYTHONPATH=tests $(BIN)/python -m support.columns > docs/columns.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable '.[$(@F:.%=%)]'
	@touch $@

$(PEER)/.installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --quiet --disable-pip-version-check msprof-analyze==26.2.0
	@touch $@

$(RELEASE): | $(BIN)/python
	$(INSTALL) --no-deps --target $@ git+file://$(CURDIR)@6b8d448
