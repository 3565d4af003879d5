PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint docs test-cluster bench bench-accuracy gpu-check

demo: $(VENV)/.installed
	$(BIN)/embedkit demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/flake8 embedkit
	$(BIN)/mypy
	$(BIN)/lint-imports

# The reference comes from the code, which Sphinx does not watch, so every page is read afresh.
docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env docs docs/_build

# Ray listens on every interface, so it gets a network with nothing but loopback.
test-cluster: $(VENV)/.installed-dev $(VENV)/.installed-ray
	unshare -rn sh -c 'ip link set lo up && OMP_NUM_THREADS=1 timeout 1200 $(BIN)/pytest -q -m cluster tests/models/test_ray.py'

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-accuracy: $(VENV)/.installed
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

# Installs nothing, so that it runs with no network: in the virtual environment if there is one, or else as it is.
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: PY = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(PY) -m pytest -q -m gpu tests/models/test_gpu.py
	$(PY) -m benchmarks.speed --device cuda --random-weights pictures photos texts training grids

labonte-%: $(VENV)/.installed
	$(BIN)/embedkit reproduce $@ $(ARGS)

mehta-%: $(VENV)/.installed
	$(BIN)/embedkit reproduce $@ $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
