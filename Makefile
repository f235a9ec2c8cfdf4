PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled as they are first imported, which is quicker than compiling all at install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench

demo: .venv/.demo
	$(BIN)/modelyard demo

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 -q

# DATA is a folder that holds flowers/. See docs/speed.md.
bench: .venv/.dev
	$(BIN)/python benchmarks/classify.py $(DATA)/flowers
	$(BIN)/python benchmarks/scale.py $(DATA)/flowers

# One stamp for each extra, so that installing again waits for a change of dependencies.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
