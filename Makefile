PYTHON ?= python3
BIN := .venv/bin
# Two at a time, with one thread each: torch's thread pools are very slow when they compete.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo install test test-full lint docs gpu-report wheel browser bytecode

demo: install
	exec $(BIN)/coppice up --demo

install: .venv/installed

test: .venv/installed-dev browser bytecode
	$(PYTEST)

test-full: .venv/installed-dev browser bytecode
	$(PYTEST) -m full

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m docs.generate

gpu-report: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_report

wheel: | $(BIN)/pip
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Coppice needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed

browser: .venv/installed-dev
	@test -n "$$COPPICE_CHROMIUM" || command -v chromium >/dev/null || $(BIN)/playwright install chromium \
		|| echo "No Chromium could be installed, so the browser tests will be skipped."

# Tests start hundreds of processes, and where PYTHONDONTWRITEBYTECODE is set each would compile the source again.
bytecode: .venv/installed-dev
	@$(BIN)/python -m compileall -q client rollouts trainer webapp
