PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PARALLEL := -n auto --maxprocesses 4 --dist loadfile

.PHONY: run test test-postgres lint format bench screenshot pins

run: $(INSTALLED)
	$(BIN)/python manage.py quickstart $(if $(UPSTREAM),--upstream $(UPSTREAM)) \
		$(if $(KEY_FILE),--key-file $(KEY_FILE)) $(if $(LISTEN),--listen $(LISTEN))

test: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-postgres: $(INSTALLED)
	$(BIN)/python -m tests.on_postgres $(PARALLEL) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

bench: bench-overhead

screenshot: bench-screenshot

# `make bench-NAME` runs tests/benchmarks/NAME.py.
bench-%: $(INSTALLED)
	$(BIN)/python -m tests.benchmarks.$(subst -,_,$*) $(ARGS)

# Rewrites requirements.txt after a change to pyproject.toml. Needs uv.
pins:
	uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.11 --no-header --no-annotate -o requirements.txt

$(INSTALLED): requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@
