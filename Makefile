# Each target sets up what it needs in .venv. It takes Python 3.10 or later, and GCC or Clang.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/simd/*)
# SKBUILD_CMAKE_DEFINE=LF_WERROR=ON makes the C++ compiler's warnings errors.
INSTALL := $(BIN)/python -m pip install --quiet --config-settings=build-dir=build/editable -e
# One thread for each worker; the tests of threading ask for more themselves.
THREADS := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
EMULATE := -m pytest -q -n auto --maxprocesses 8 --dist worksteal --emulate 80 90
OLDEST := build/oldest

.PHONY: demo test test-emulated test-oldest lint docs bench sanitize test-install

demo: .venv/core.stamp
	$(BIN)/legendretron-fast demo

test: .venv/dev.stamp
	$(THREADS) $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
	$(THREADS) $(BIN)/python $(EMULATE) --chosen

test-emulated: .venv/dev.stamp
	$(THREADS) $(BIN)/python $(EMULATE)

# The project is not installed there: the Triton backend runs from the checkout, without the C++.
test-oldest: $(OLDEST)/stamp
	$(THREADS) $(OLDEST)/bin/python $(EMULATE) --chosen

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# From scratch, since Sphinx warns only about the pages that it reads.
docs: .venv/dev.stamp
	rm -rf build/docs
	$(BIN)/python -m sphinx -W -q -c docs . build/docs
	@echo "open build/docs/index.html"

bench: .venv/dev.stamp
	$(BIN)/pytest bench/cpu/test_speed.py

sanitize: .venv/dev.stamp
	bash .ci/sanitize

test-install: .venv/dev.stamp
	bash .ci/test-install

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.stamp: $(SOURCES) | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/dev.stamp: $(SOURCES) | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch .venv/core.stamp $@

$(OLDEST)/stamp:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --no-compile \
		"torch==2.11.*" "triton==3.6.*" mpmath numpy pytest pytest-xdist
	touch $@
