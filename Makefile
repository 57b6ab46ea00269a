PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: run test lint gpu

run: .venv/package
	$(BIN)/fedsketch run $(ARGS)

test: .venv/tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every GPU test and benchmark, with the Python that is on the path. It installs nothing.
gpu:
	$(PYTHON) -m experiments.gpu $(ARGS)

.venv/package: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable '.[mpi]'
	touch $@

.venv/tools: .venv/package
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@
