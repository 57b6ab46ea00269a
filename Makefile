PYTHON ?= python3
BIN := .venv/bin
ARGS ?=
INSTALL ?= $(BIN)/python -m pip install

.PHONY: run test lint gpu

run: .venv/package
	$(BIN)/fedsketch run $(ARGS)

# Three workers suit two cores: one starts the engines, and waits for them half the time.
test: .venv/tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every GPU test and benchmark, with the Python that is on the path. It installs nothing.
gpu:
	$(PYTHON) -m experiments.gpu $(ARGS)

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/package: pyproject.toml requirements-dev.txt | .venv/bin/pip
	$(INSTALL) --quiet --constraint requirements-dev.txt --editable '.[mpi]'
	touch $@

.venv/tools: .venv/package
	$(INSTALL) --quiet --requirement requirements-dev.txt
	touch $@
