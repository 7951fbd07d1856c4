PYTHON ?= python3
BIN := .venv/bin
# Marks of what .venv holds: Forge alone, or with every developer's tool too.
LIGHT := .venv/.installed-light
READY := .venv/.installed
# Tests start many processes, which need bytecode even where Python is told to write none.
PYTEST = $(BIN)/python -m compileall -q forge && $(BIN)/pytest --numprocesses 2 --dist loadfile
# In any other mode, a clone named forge would hide the package from scripts beside it.
EDITABLE := --constraint constraints.txt --config-settings editable_mode=compat --editable

.PHONY: install train test test-all test-slow test-newest lint docs bench gpu gpu-kit

install: $(READY)

$(LIGHT): setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(EDITABLE) .
	touch $@

$(READY): setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(EDITABLE) ".[dev]"
	touch $(LIGHT) $@

train: $(LIGHT)
	$(BIN)/forge train forage --seconds 120

test: $(READY)
	$(PYTEST) -m "not slow"

# By default files with few tests come last, and here those take longest, as installing does.
test-slow: $(READY)
	$(PYTEST) -m slow --no-loadscope-reorder

test-all: test test-slow

# The newest Python gets a short, broad part of the tests: those that read classes, annotations or
# bytecode, that send code to other processes, and that train, save and resume each kind of world.
NEWEST_PYTHON := 3.14
NEWEST := .venv-newest
NEWEST_TESTS := tests/core tests/cli tests/release tests/test_public_surface.py \
	tests/pairs/test_pairs.py::test_a_run_goes_on_exactly_in_new_interpreters \
	$(addprefix tests/blade/,adapters lib variant) \
	$(addprefix tests/blade/compiled/test_,compiling.py rng.py worlds.py) \
	$(addprefix tests/embyr/test_,clips.py run.py) \
	$(addprefix tests/ethyr/,torch/compiler/test_architectures.py torch/test_launch.py torch/test_save.py) \
	$(addprefix tests/trinity/,algorithms/test_function.py environments/test_batched_environments.py \
		exporting/test_export.py runs/test_resume.py settings/test_config.py)
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

# conda-forge has both that Python and a CPU build of torch, which pip is told to leave in place.
$(NEWEST)/.installed: setup.cfg Makefile
	$(if $(CONDA),,$(error Testing on Python $(NEWEST_PYTHON) needs micromamba, mamba or conda))
	rm -rf $(NEWEST)
	$(CONDA) create --quiet --yes --prefix $(abspath $(NEWEST)) --override-channels \
		--channel conda-forge python=$(NEWEST_PYTHON) "pytorch=*=cpu_*" pip
	$(NEWEST)/bin/python -m pip list --format freeze | grep '^torch==' > $(NEWEST)/torch.txt
	$(NEWEST)/bin/python -m pip install --quiet --constraint $(NEWEST)/torch.txt \
		--config-settings editable_mode=compat --editable ".[test]"
	touch $@

test-newest: BIN := $(NEWEST)/bin
test-newest: $(NEWEST)/.installed
	$(PYTEST) -m "not slow" $(NEWEST_TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A warning, such as a broken link or a page that the navigation lacks, fails the build.
docs: $(READY)
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs
	@echo "Open build/docs/index.html"

bench: $(READY)
	$(BIN)/python -m pip install --quiet $(EDITABLE) ".[peers]"
	$(BIN)/python -m benchmarks.targets $(PARTS)

# These build no .venv, so that the machine's own torch is the one that is tested.
GPU := $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu.check

gpu:
	$(GPU) $(if $(LOGS),--logs "$(LOGS)")

gpu-kit:
	$(GPU) --pack
