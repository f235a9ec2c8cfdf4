PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
# Compiled at once, or a peer's first timed run would pay for that.
INSTALL_PEER := $(UV) pip install --quiet --compile-bytecode
OWN_ENVIRONMENTS := $(foreach name,ultralytics autogluon llamafactory garden,.venv/$(name)/.ready)
# Modules are compiled as they are first imported, which is quicker than compiling all at install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bytecode wheel pytest docs extras lowest bench gpu gpu-wheels gpu-rehearsal

demo: .venv/.demo
	$(BIN)/modelyard demo

# The first three each keep one core busy, so they run side by side.
test: .venv/.dev
	$(MAKE) --no-print-directory --jobs 2 lint bytecode wheel pytest

# With the few tests that would take `make test` past 15 minutes on a slow machine.
test-all: export PYTEST_ADDOPTS = --slow
test-all: test

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Both of pytest's workers would compile the same modules. This does it once; errors show later.
bytecode: .venv/.dev
	-$(BIN)/pytest --collect-only -qq > /dev/null

wheel: .venv/.dev
	.ci/installed core

pytest: bytecode
	$(BIN)/pytest -n 2 --dist worksteal -q

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

# With the newest release of everything, as a user gets them.
extras: $(UV)
	UV_NO_CONFIG=1 .ci/installed all

# The tests, with each dependency at its lower bound. For example:
# make lowest PYTHON=python3.12 TESTS=tests/data
lowest: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv/lowest
	grep -oE '[A-Za-z0-9._-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv/lowest/pins.txt
	$(UV) pip install --quiet --python .venv/lowest -c .venv/lowest/pins.txt --editable '.[dev,8bit]'
	.venv/lowest/bin/pytest -q $(or $(TESTS),-n 2)

# See docs/speed.md for DATA, ONLY and CONTINUE.
bench: .venv/.dev .venv/peers/.ready $(OWN_ENVIRONMENTS) .venv/trl/.ready
	BENCH_CONTINUE=$(CONTINUE) $(BIN)/python benchmarks/run.py $(DATA) $(ONLY)

# On a machine with a registry. GPU_PYTHON is the version of the GPU machine's Python.
gpu-wheels: DOWNLOAD = $(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: \
	--python-version $(or $(GPU_PYTHON),3.12) --platform manylinux2014_x86_64
gpu-wheels:
	rm -rf wheels
	$(DOWNLOAD) braceexpand google-crc32c platformdirs pydantic ruamel.yaml
	$(DOWNLOAD) --no-deps 'diffusers==0.40.*' execnet opacus pytest-xdist
	$(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: --platform any chardet
	du -sh wheels

# With the machine's own Python, torch, timm, transformers and peft. It downloads nothing.
gpu: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/build/gpu:$(PYTHONPATH)
gpu: export HF_HUB_OFFLINE := 1
gpu:
	rm -rf build/gpu
	for wheel in $(wildcard wheels/*.whl); do $(PYTHON) -S -m zipfile -e $$wheel build/gpu; done
	$(PYTHON) -m pytest -q -m gpu -n auto --maxprocesses 8 --dist worksteal tests/gpu; tests=$$?; \
		BENCH_PEERS=$$(command -v $(PYTHON)) $(PYTHON) benchmarks/run.py gpu && exit $$tests

# The same, tiny, on the CUDA stand-in. Its figures mean nothing.
gpu-rehearsal: .venv/.dev
	BENCH_SMOKE=1 PYTHONPATH=$(CURDIR)/tests/helpers/standin:$(CURDIR)/tests/helpers \
		$(MAKE) gpu PYTHON=$(CURDIR)/$(BIN)/python

# The trainers that the benchmarks compare with, on the same libraries as modelyard.
.venv/peers/.ready: benchmarks/peers.txt | .venv/.dev
	test -x .venv/peers/bin/python || $(BIN)/python -m venv .venv/peers
	$(UV) pip freeze --quiet --python .venv \
		| grep -E '^(torch|torchvision|timm|transformers|pillow)==' > .venv/peers/pins.txt
	$(INSTALL_PEER) --python .venv/peers -c .venv/peers/pins.txt -r $<
	touch $@

# These pin libraries of their own.
.venv/ultralytics/.ready: PACKAGES = ultralytics timm
.venv/autogluon/.ready: PACKAGES = autogluon.multimodal
.venv/llamafactory/.ready: PACKAGES = llamafactory==0.9.5 galore-torch apollo-torch
.venv/garden/.ready: PACKAGES = tf-models-official==2.20.0
$(OWN_ENVIRONMENTS): | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(INSTALL_PEER) --python $(@D) $(PACKAGES)
	touch $@

# TRL runs on modelyard's torch and transformers.
.venv/trl/.ready: | .venv/.dev
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip freeze --quiet --python .venv | grep -E '^(torch|transformers)==' > $(@D)/pins.txt
	$(INSTALL_PEER) --python $(@D) -c $(@D)/pins.txt trl peft pillow torchvision num2words
	touch $@

# One stamp for each extra, so that installing again waits for a change of dependencies.
.venv/.%: pyproject.toml $(UV)
	$(UV) pip install --quiet --python .venv --editable '.[$*]'
	touch $@

# uv unpacks in parallel, and its environments share one copy of torch.
$(UV):
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile uv
