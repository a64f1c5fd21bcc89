PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-slow test-cuda test-servers test-floors lint gpu-check gpu-wheels

setup: $(VENV)/.installed .lint

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

# mypy and import-linter read folders, so they get links that lay the package out as a wheel does.
.lint:
	mkdir -p .lint/cbench
	ln -sr cbench/*.py engine harness templates workloads .lint/cbench

demo: setup
	$(BIN)/cbench run --workload chat.yaml

# The tests start many processes, which should not each compile the source again.
test: setup
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadgroup -ra -m "not cuda and not slow and not servers"

test-slow: setup
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadgroup -ra -m slow

# Needs no GPU: it compiles the kernels for real ones, and runs them and the GPU check in Triton's interpreter.
test-cuda: setup
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadfile -ra -m cuda

# Installs llama.cpp, Ollama, Dynamo and vllm-router in ~/.cache/cbench-ci, and runs them where only loopback can be reached.
test-servers: setup
	$(BIN)/python -m tests.servers.install
	HF_HUB_OFFLINE=1 unshare --map-root-user --net $(BIN)/pytest -ra -m servers tests/servers

# Tests that use the libraries and need no model, with each dependency at its declared floor.
FLOOR_TESTS := $(addprefix tests/engine/,core server sim) tests/harness/targets/test_endpoint.py \
	$(addprefix tests/harness/studies/test_,advice.py capacity.py compare.py history.py sweep.py) \
	$(addprefix tests/harness/,analysis cli client results workload report/test_exports.py report/test_throughput_chart.py)

test-floors: setup
	PYTHONDONTWRITEBYTECODE= $(BIN)/python tests/floors.py $(VENV)/floors \
		-n 2 --dist loadgroup -m "not cuda and not slow" $(FLOOR_TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd .lint && $(abspath $(BIN))/lint-imports --config ../pyproject.toml

# These two set nothing up, so that the check runs without a network. They use the project's environment if there is one.
ANY_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

gpu-check:
	$(ANY_PYTHON) -m benchmarks.gpu_check $(ARGS)

# Downloads what an offline GPU machine lacks into .wheels, where gpu-check finds it.
gpu-wheels:
	$(ANY_PYTHON) -m benchmarks.gpu_check.wheels $(ARGS)
