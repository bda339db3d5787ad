MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PYTHON ?= python3
JOBS ?= 1
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install
COMMA := ,

ifeq ($(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU'),0)
EXTRAS ?=
PINS ?= torch==2.13.0
FLAGS ?= --data-parallel-size 2
else
EXTRAS ?= cuda
endif

.PHONY: serve test lint clean

serve: .venv/installed
	$(BIN)/moray serve $(MODEL) $(FLAGS)

test: .venv/installed-dev
	MORAY_TEST_JOBS=$(JOBS) $(BIN)/python -m tests.isolated pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv build dist src/*.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet $(PINS) -e '.$(if $(EXTRAS),[$(EXTRAS)])'
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet $(PINS) -e '.[$(if $(EXTRAS),$(EXTRAS)$(COMMA))dev]'
	touch .venv/installed $@
