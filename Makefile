PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LIBRARY_ENVS ?= .library-envs
REQUIREMENTS := tests/third_party/requirements

.PHONY: demo test test-libraries lint bench

demo: $(VENV)/base.stamp
	$(BIN)/python examples/demo.py

test: $(VENV)/test.stamp
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

# Takes ARGS="timm e3nn/linear" for a subset, or ARGS="--write-table docs/models.md".
test-libraries: $(LIBRARY_ENVS)/general.stamp $(LIBRARY_ENVS)/vision.stamp $(LIBRARY_ENVS)/vision-no-deps.stamp
	$(PYTHON) tests/third_party/run.py --environments $(LIBRARY_ENVS) $(ARGS)

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/test.stamp
	$(BIN)/python benchmarks/files.py --plot docs/images/benchmark.png

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.stamp: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable .
	touch $@

$(VENV)/test.stamp: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[test]'
	touch $@ $(VENV)/base.stamp

$(LIBRARY_ENVS)/%.stamp: $(REQUIREMENTS)/%.txt $(REQUIREMENTS)/base.txt constraints.txt
	$(PYTHON) -m venv $(LIBRARY_ENVS)/$*
	$(LIBRARY_ENVS)/$*/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	touch $@

$(LIBRARY_ENVS)/vision-no-deps.stamp: $(REQUIREMENTS)/vision-no-deps.txt $(LIBRARY_ENVS)/vision.stamp
	$(LIBRARY_ENVS)/vision/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	touch $@
