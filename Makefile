PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup setup-zoo setup-openmmlab train test test-ci test-slow lint lock bundle

setup: $(VENV)/.installed

$(VENV)/.installed: requirements/install.sh requirements/lock.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	sh requirements/install.sh $(BIN)/python
	touch $@

setup-zoo: setup .zoo/.installed

# Outside the environment, where transformers would import them in every other test.
.zoo/.installed: requirements/zoo.txt | $(VENV)/.installed
	rm -rf .zoo
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target .zoo --requirement $<
	touch $@

# tests/openmmlab starts this environment's Python, and skips without it.
setup-openmmlab: .openmmlab/.installed

.openmmlab/.installed: requirements/openmmlab.sh requirements/openmmlab.txt requirements/lock.txt
	sh requirements/openmmlab.sh .openmmlab
	touch $@

# Trains pointpillars/first_run, unless ARGS names a config: make train ARGS="gpt/synthetic --zero 3 --nproc 2"
NAMED_CONFIG = $(filter %.py %.yaml %.yml %.json,$(ARGS))$(wildcard $(ARGS:%=configs/%.py))
train: setup
	$(BIN)/python launch/train.py $(if $(NAMED_CONFIG),,pointpillars/first_run) $(ARGS)

# Most tests keep one core busy. A file stays in one process, since its tests share launches.
test: setup
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-ci: setup-zoo
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "slow and ci" $(ARGS)

test-slow: setup-zoo
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# After changing the dependencies in pyproject.toml. Versions that still fit are kept.
lock: setup
	$(BIN)/uv pip compile pyproject.toml --all-extras --no-header --no-annotate --quiet \
		--no-emit-package torch --no-emit-package triton --constraint requirements/torch.txt \
		--output-file requirements/lock.txt
	sed -i -E '/^(nvidia|cuda)-/d' requirements/lock.txt

# The wheels for a GPU machine with no network, where `sh benchmarks/offline.sh` uses them.
bundle:
	$(PYTHON) requirements/bundle.py $(ARGS)
