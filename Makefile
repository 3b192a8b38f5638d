PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/node_modules/.bin:$(CURDIR)/.tools/seaweedfs/bin:$(PATH)

.PHONY: demo test lint versions lowest newest bench soak

demo: .venv/installed
	$(BIN)/python examples/demo.py

# In the order of the files. By default, those with a few long tests would all come last.
# Three workers keep two cores busy, as many tests wait for a server.
test: .venv/installed
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A minute of the tests on the oldest dependencies, and on the newest Python.
versions: lowest newest

lowest newest: .venv/installed
	bash .ci/versions $@

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

# uv resolves in seconds what takes pip minutes, but only pip reads a mirror from pip.conf.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --editable ".[dev]" || \
		$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
