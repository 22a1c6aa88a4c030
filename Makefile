PYTHON ?= python$(shell cat .python-version)
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
BIN = .venv/bin

.PHONY: demo docs test test-all test-slow test-lowest lint

demo: .venv-demo/installed
	.venv-demo/bin/zoo train td3 Pendulum-v1
	.venv-demo/bin/zoo eval td3 Pendulum-v1

test: lint
	$(BIN)/pytest --numprocesses auto -m "not slow"

test-all: test test-slow

test-slow: .venv/installed
	$(BIN)/pytest --numprocesses auto -m slow

# Runs the quick tests with every dependency at the lower bound that pyproject.toml declares.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	sed -E 's/\[[a-z-]+\]>=/>=/' pyproject.toml | grep -oE '[A-Za-z][A-Za-z0-9_-]*>=[0-9.]+' | sed 's/>=/==/' \
		> .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install --quiet --disable-pip-version-check --only-binary :all: \
		--constraint .venv-lowest/constraints.txt --editable '.[dev,mujoco,atari,ray,tune]'
	.venv-lowest/bin/pytest --numprocesses auto -m "not slow"

# Regenerates docs/api.md, docs/commands.md and the tables of settings in docs/algorithms.md.
docs: .venv/installed
	$(BIN)/python scripts/write_api_page.py
	$(BIN)/python scripts/write_commands_page.py
	$(BIN)/python scripts/write_algorithms_page.py

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP_INSTALL) --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@# Box2D is built from source, and an isolated build would not find SWIG.
	$(BIN)/python $(PIP_INSTALL) swig setuptools
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python $(PIP_INSTALL) --no-build-isolation box2d-py
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev,box2d,mujoco,atari,ray,tune]'
	touch $@
