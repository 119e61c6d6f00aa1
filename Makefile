PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
READY := $(VENV)/.installed
MATRIX := 1.10.2 1.13.1 2.0.1 2.4.1 2.8.0 2.11.0 2.12.0 2.14.1 latest
# The other releases on either side of where an upstream case begins or ends.
BOUNDARIES := 1.7.1 1.8.1 1.9.0 1.11.0 2.1.0 2.2.0 2.3.1 2.4.0 2.6.0 2.7.0 2.9.0 2.13.0 2.14.0
WORKERS ?= 4
JOB_PYTHON ?= $(abspath $(BIN))/python

# The tests start thousands of processes, which would each compile ddprepro again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick test-check lint docs matrix gpu-report swap teardown check-catalog benchmark

run: $(RUNNABLE)
	$(BIN)/ddprepro run-all --tag forum --torch affected

# A file goes whole to one worker, since its tests share runs.
test: $(READY)
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder -rfEs --no-fold-skipped

test-quick: $(READY)
	$(BIN)/pytest -m quick

# The real-job tests of check and compare. JOB_PYTHON is the interpreter of the jobs, whose torch may be another version.
test-check: $(READY)
	JOB_PYTHON=$(JOB_PYTHON) $(BIN)/pytest --numprocesses=$(WORKERS) -m "not quick" \
		tests/rules tests/test_patch_table.py tests/test_check_harmless.py tests/test_check_sharded.py \
		tests/test_compare_same.py tests/test_compare_different.py tests/test_compare_resumed.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: $(READY)
	$(BIN)/python -m tools.generate_docs

# Needs tens of gigabytes, and takes hours on two cores.
matrix: $(READY)
	$(BIN)/ddprepro matrix $(addprefix --torch ,$(MATRIX)) --device cpu --json build/matrix.json
	$(BIN)/ddprepro matrix train_returns_none --torch 1.6.0 --torch 1.7.0 --device cpu --json build/matrix-oldest.json
	$(BIN)/ddprepro matrix --tag upstream --exclude train_returns_none --exclude gan_double_forward \
		$(addprefix --torch ,$(BOUNDARIES)) --device cpu --drop-envs --json build/matrix-boundaries.json
	$(BIN)/python -m tools.generate_docs build/matrix-oldest.json build/matrix-boundaries.json build/matrix.json

# Installs nothing: a GPU machine may have no network, and has a torch of its own.
gpu-report:
	$(if $(wildcard $(RUNNABLE)),$(BIN)/python,$(PYTHON)) -m tools.gpu_report $(ARGS)

teardown: $(READY)
	$(BIN)/python -m tools.teardown cases/unused_parameters/fixed.py

swap: $(READY)
	$(BIN)/python -m tools.swap

check-catalog: $(READY)
	$(BIN)/python -m tools.check_catalog

benchmark: $(READY)
	$(BIN)/python -m tools.benchmark_run
	$(BIN)/python -m tools.benchmark_diagnose
	$(BIN)/python -m tools.benchmark_check
	$(BIN)/python -m tools.benchmark_compare
	$(BIN)/python -m tools.benchmark_reduce

# The harness is installed first, because it chooses the build of torch that fits this machine.
$(RUNNABLE): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install ./harness
	$(BIN)/python -m tools.install_torch
	$(BIN)/python -m pip install --editable .
	touch $@

$(READY): $(RUNNABLE)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
