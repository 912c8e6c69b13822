PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(wildcard trainer/native/csrc/*.* trainer/native/csrc/operators/*)
# import-linter runs without the editable install, which would show it the whole checkout as part of the package.
PACKAGES = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

.PHONY: run test test-long test-gpu test-lowest test-newest lint sanitize bench wheel

run: .venv/built
	$(BIN)/trainer fit configs/digits.toml

# The tests start many processes, which would each compile the source where Python is set not to keep bytecode.
test: .venv/built .venv/tools
	$(BIN)/python -m compileall -q trainer cli hooks mergers scorers
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not long" $(ARGS)

test-long: .venv/built .venv/tools .venv/long-tools
	$(BIN)/python -m compileall -q trainer cli hooks mergers scorers
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m long $(ARGS)

# It installs nothing. So it takes the torch of `PYTHON` if that is given or there is no .venv.
test-gpu:
	$(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/built)),$(BIN)/python,$(PYTHON)) tests/gpu/main.py $(ARGS)

test-lowest test-newest: test-%: .venv/tools wheel
	bash tests/versions.sh $* $(ARGS)

lint: .venv/built .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=$(PACKAGES) $(BIN)/python -S $(BIN)/lint-imports

sanitize: .venv/built .venv/tools
	bash tests/native/sanitize.sh $(ARGS)

bench: .venv/built .venv/peers
	$(BIN)/python benchmarks/headline.py $(ARGS)

# torch brings libgomp and loads it first. A copy in the wheel would have a second pool of threads.
wheel: .venv/packaging
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel .
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -q -c requirements-dev.txt torch -e .
	touch $@

.venv/tools: requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -r $<
	touch $@

.venv/long-tools: tests/requirements-long.txt | .venv/tools
	$(BIN)/pip install -q -c requirements-dev.txt -r $<
	touch $@

.venv/packaging: | $(BIN)/python
	$(BIN)/pip install -q auditwheel build patchelf
	touch $@

.venv/peers: benchmarks/requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -c requirements-dev.txt -r $<
	touch $@
