PYTHON ?= python3
BIN := .venv/bin
PRODUCT := .venv/installed-product
DEV_TOOLS := .venv/installed-dev
PARALLEL := -n auto --maxprocesses 4 --dist loadfile
KILL_TESTS := tests/e2e/test_kills.py tests/e2e/batches/test_kills.py

.PHONY: run test test-postgres test-long lint format docs bench screenshot pins

run: $(PRODUCT)
	$(BIN)/python manage.py quickstart $(if $(UPSTREAM),--upstream $(UPSTREAM)) \
		$(if $(KEY_FILE),--key-file $(KEY_FILE)) $(if $(LISTEN),--listen $(LISTEN))

test: $(DEV_TOOLS)
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-postgres: $(DEV_TOOLS)
	$(BIN)/python -m tests.on_postgres $(PARALLEL) $(ARGS)

# The tests marked `long`, which `make test` leaves out. The runs of the kill tests go side by side.
test-long: $(DEV_TOOLS)
	$(BIN)/pytest -n 2 -rP -m long $(KILL_TESTS) $(ARGS)
	$(BIN)/pytest $(PARALLEL) -m long $(addprefix --ignore ,$(KILL_TESTS))

lint: $(DEV_TOOLS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(DEV_TOOLS)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

docs: $(DEV_TOOLS)
	$(BIN)/mkdocs build

bench: bench-overhead

screenshot: bench-screenshot

# `make bench-NAME` runs tests/benchmarks/NAME.py.
bench-%: $(DEV_TOOLS)
	$(BIN)/python -m tests.benchmarks.$(subst -,_,$*) $(ARGS)

# Rewrites both requirements files after a change to pyproject.toml. Needs uv.
# requirements-dev.txt leaves out what requirements.txt pins, so that each version is written once.
COMPILE := uv pip compile -q pyproject.toml --universal --python-version 3.11 --no-header --no-annotate
pins:
	$(COMPILE) -o requirements.txt
	$(COMPILE) --extra dev --constraint requirements.txt -o requirements-dev.txt \
		$$(sed 's/==.*//; s/^/--no-emit-package /' requirements.txt)
	sed -i '/^#/d; /^$$/d' requirements-dev.txt

$(PRODUCT): requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

$(DEV_TOOLS): requirements-dev.txt $(PRODUCT)
	$(BIN)/pip install -r requirements.txt -r requirements-dev.txt
	touch $@
