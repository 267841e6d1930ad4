# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test lint bench

demo: .venv/installed
	.venv/bin/factorgraphs infer example:asia -e xray=yes -e smoke=no

test: .venv-test/installed
	.venv-test/bin/pytest

lint: .venv-lint/installed
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable '.[$*]'
	touch $@
