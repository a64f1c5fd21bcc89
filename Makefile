PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-slow test-cuda lint gpu-check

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
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadgroup -ra -m "not cuda and not slow"

test-slow: setup
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadgroup -ra -m slow

# Needs no card: it compiles every kernel, and runs the GPU check's own code in Triton's interpreter.
test-cuda: setup
	$(BIN)/pytest -n 2 -ra -m cuda

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd .lint && $(abspath $(BIN))/lint-imports --config ../pyproject.toml

# Installs nothing, so that it runs without a network: it uses the project's environment if there is one.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
