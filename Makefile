PYTHON ?= python3
BIN = .venv/bin

.PHONY: run test gpu docs lint

run: .venv/installed
	$(BIN)/python train.py

test: .venv/tested
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

gpu: .venv/benchmarked
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/speed.py --device cuda

docs: .venv/installed
	$(BIN)/python docs/generate.py

# Checkers see callbacks/ and configs/ inside the package only once it is built.
lint: .venv/tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/site .
	cd build/site && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p shapeval
	cd build/site && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache --no-logo
	rm -rf build

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/tested: .venv/installed
	$(BIN)/pip install --editable '.[test]'
	touch $@

.venv/benchmarked: .venv/tested
	$(BIN)/pip install --editable '.[bench]'
	touch $@
