PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LIBRARY_ENVS ?= .library-envs
REQUIREMENTS := tests/third_party/requirements
PYTHON_ENVS ?= .python-envs
OLDEST := $(PYTHON_ENVS)/oldest/bin/python
NEWEST := $(PYTHON_ENVS)/newest/bin/python
PYTEST_OPTIONS ?= -n auto --maxprocesses 4 --dist loadfile
CREATE_ENV := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix

.PHONY: demo test test-libraries test-pythons test-exchange test-oldest test-newest lint docs bench

demo: $(VENV)/base.stamp
	$(BIN)/python examples/demo.py

test: $(VENV)/test.stamp
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_OPTIONS)

# Takes ARGS="timm e3nn/linear" for a subset, or ARGS="--write-table docs/reference/models.md".
test-libraries: $(LIBRARY_ENVS)/general.stamp $(LIBRARY_ENVS)/vision.stamp $(LIBRARY_ENVS)/vision-no-deps.stamp
	$(PYTHON) tests/third_party/run.py --environments $(LIBRARY_ENVS) $(ARGS)

test-pythons: test-exchange test-oldest test-newest

test-exchange: $(PYTHON_ENVS)/oldest.stamp $(PYTHON_ENVS)/newest.stamp
	OMP_NUM_THREADS=1 $(NEWEST) -m pytest tests/pythons/test_exchange.py --other-python $(abspath $(OLDEST))

# These two take ARGS="tests/core -x" for pytest.
test-oldest: $(PYTHON_ENVS)/oldest.stamp
	OMP_NUM_THREADS=1 $(OLDEST) -m pytest $(PYTEST_OPTIONS) -rfEs --skip-absent $(ARGS)

test-newest: $(PYTHON_ENVS)/newest.stamp
	OMP_NUM_THREADS=1 $(NEWEST) -m pytest $(PYTEST_OPTIONS) -rfEs $(ARGS)

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each warning, such as that of a broken link, fails the build. A page that is not read again gives none,
# hence the fresh environment.
docs: $(VENV)/docs.stamp
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/docs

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

$(VENV)/docs.stamp: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[docs]'
	touch $@ $(VENV)/base.stamp

$(LIBRARY_ENVS)/%.stamp: $(REQUIREMENTS)/%.txt $(REQUIREMENTS)/base.txt constraints.txt
	$(PYTHON) -m venv $(LIBRARY_ENVS)/$*
	$(LIBRARY_ENVS)/$*/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	touch $@

$(LIBRARY_ENVS)/vision-no-deps.stamp: $(REQUIREMENTS)/vision-no-deps.txt $(LIBRARY_ENVS)/vision.stamp
	$(LIBRARY_ENVS)/vision/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

# torch comes from conda-forge with the interpreter, since its builds there need no CUDA.
$(OLDEST):
	$(CREATE_ENV) $(abspath $(PYTHON_ENVS))/oldest python=3.11 pytorch-cpu=2.9.1 numpy=1.26 pip

$(NEWEST):
	$(CREATE_ENV) $(abspath $(PYTHON_ENVS))/newest python=3.14 pytorch-cpu=2.10 pip

$(PYTHON_ENVS)/oldest.stamp: setup.cfg tests/pythons/oldest.txt | $(OLDEST)
	$(OLDEST) -m pip install --quiet --no-compile --requirement tests/pythons/oldest.txt --editable .
	touch $@

$(PYTHON_ENVS)/newest.stamp: setup.cfg constraints.txt | $(NEWEST)
	grep -v '^torch==' constraints.txt > $(PYTHON_ENVS)/constraints.txt
	$(NEWEST) -m pip install --quiet --no-compile --constraint $(PYTHON_ENVS)/constraints.txt --editable '.[test]'
	touch $@
