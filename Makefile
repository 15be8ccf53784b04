PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.moefuse-ready
OTHER := $(abspath $(VENV))/other-versions
OLD_NVRTC := $(OTHER)/nvidia/cuda_nvrtc/lib

# `===` passes over a "+cpu" build, which pip would otherwise prefer wherever it can see one.
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
TORCH ?= $(if $(HAS_GPU),torch===2.13.0,torch==2.13.0)

PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup

.PHONY: run test test-all lint

run: $(READY)
	$(BIN)/moefuse bench $(ARGS)

test: $(READY)
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(READY) $(OTHER)
	$(PYTEST) $(ARGS)
	PYTHONPATH=$(OTHER) LD_LIBRARY_PATH=$(OLD_NVRTC) LD_PRELOAD=libnvrtc.so.12 \
		$(PYTEST) -m "not slow" tests/backends/test_*_compiles.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror src/moefuse/backends/hopper/kernels/*
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-logo

# A GPU build of torch pins its own kernel compilers, so ours are added only beside a CPU build.
$(READY): pyproject.toml requirements/dev.txt requirements/cpu-torch.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" -r requirements/dev.txt -e .
	$(BIN)/python -c "import sys, torch; sys.exit(not (torch.version.cuda or torch.version.hip))" \
		|| $(BIN)/python -m pip install -r requirements/cpu-torch.txt
	touch $@

$(OTHER): requirements/other-versions.txt | $(READY)
	rm -rf $@
	$(BIN)/python -m pip install --target $@ -r $<
