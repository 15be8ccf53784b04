MAKEFLAGS += --no-print-directory
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.moefuse-ready
OTHER := $(abspath $(VENV))/other-versions
VLLM := $(abspath $(VENV))/vllm
WRITERS := $(abspath $(VENV))/writers
NEWEST_VLLM := 0.36.0
NEWEST := $(abspath $(VENV))/newest-transformers
NEWEST_TORCH := $(abspath $(VENV))/newest-torch
OLD_NVRTC := $(OTHER)/nvidia/cuda_nvrtc/lib

# `===` passes over a "+cpu" build, which pip would otherwise prefer wherever it can see one.
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
TORCH ?= $(if $(HAS_GPU),torch===2.13.0,torch==2.13.0)

PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup

# Builds the CPU extension in the folder $(1), with the options $(2), and puts it in the package under $(3).
define build_extension
	$(CMAKE) -S . -B $(1) -DPython_EXECUTABLE=$(abspath $(BIN))/python $(2)
	$(CMAKE) --build $(1) --parallel 2
	$(CMAKE) --install $(1) --prefix $(3)
endef
CMAKE = $(firstword $(wildcard $(BIN)/cmake) cmake)
SANITIZED := build/sanitized
KERNEL_TESTS := -m "not gpu" -k "cpu and not interpreted" tests/backends/test_cpu_*.py tests/test_experts.py \
	tests/test_layer.py tests/test_properties.py tests/test_repeatability.py tests/formats/test_quantized_layers.py \
	tests/formats/test_gguf_formats.py
INSTRUCTION_SETS := from moefuse.backends.cpu import extension; print(*extension.instruction_sets()[1:])

.PHONY: run extension test test-all test-instruction-sets test-sanitized test-arm test-vllm test-writers test-newest-torch lint

run: $(READY)
	-$(MAKE) extension
	$(BIN)/moefuse bench $(ARGS)

extension: $(READY)
	$(call build_extension,build/release,-DCMAKE_BUILD_TYPE=Release,src)

test: extension
	$(PYTEST) -m "not slow" $(ARGS)

test-all: extension test-instruction-sets test-sanitized test-vllm test-writers test-newest-torch $(OTHER) $(NEWEST)
	$(PYTEST) $(ARGS)
	PYTHONPATH=$(NEWEST) $(PYTEST) -m "not slow" tests/integrations tests/cli/test_serve.py
	PYTHONPATH=$(OTHER) LD_LIBRARY_PATH=$(OLD_NVRTC) LD_PRELOAD=libnvrtc.so.12 \
		$(PYTEST) -m "not slow" tests/backends/test_*_compiles.py

# Every other target runs the best one. `torch` is the path of an install without a compiler.
test-instruction-sets: extension
	for kernels in $$($(BIN)/python -c "$(INSTRUCTION_SETS)") torch; do \
		MOEFUSE_CPU_KERNELS=$$kernels $(PYTEST) $(KERNEL_TESTS) || exit; done

# On a copy of the package. Python itself never frees all of its memory, so leaks are not looked for.
test-sanitized: $(READY)
	rm -rf $(SANITIZED)/src && mkdir -p $(SANITIZED) && cp -R src $(SANITIZED)
	$(call build_extension,$(SANITIZED),-DMOEFUSE_SANITIZE=ON,$(SANITIZED)/src)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(PYTEST) -o pythonpath="$(SANITIZED)/src tests" --capture=sys $(KERNEL_TESTS)

# It needs system packages, and so is no part of `test-all`.
test-arm: $(READY)
	tests/under_qemu.sh $(VENV) -m "not gpu and not slow" tests/backends/test_cpu_*.py $(ARGS)

# In a process of its own, since importing vLLM changes torch's settings. Elsewhere these tests skip.
test-vllm: extension $(VLLM) test-vllm-$(NEWEST_VLLM)
	PYTHONPATH=$(VLLM) $(PYTEST) -n 0 tests/vllm_plugin

# The quantizers whose checkpoints moefuse reads. Elsewhere these tests skip.
test-writers: extension $(WRITERS)
	PYTHONPATH=$(WRITERS) $(PYTEST) -n 0 tests/integrations/test_writers_own_files.py

# Another release stands in front of the oldest, whose dependencies it uses.
test-vllm-%: extension $(VLLM) $(VLLM)-%
	PYTHONPATH=$(VLLM)-$*:$(VLLM) $(PYTEST) -n 0 tests/vllm_plugin

# The tests of what leans on torch's own machinery, under the release that `pip install` picks.
test-newest-torch: extension $(NEWEST_TORCH)
	PYTHONPATH=$(NEWEST_TORCH) $(PYTEST) -m "not slow" -k "not interpreted" --ignore tests/test_install.py \
		tests/test_*.py tests/released tests/formats

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror src/moefuse/backends/cuda/kernels/*/* csrc/*.* csrc/*/*
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-logo

# A GPU build of torch pins its own kernel compilers, so ours are added only beside a CPU build.
# The package is found by a path file: an editable install's import hook would override PYTHONPATH.
$(READY): pyproject.toml requirements/dev.txt requirements/cpu-torch.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" -r requirements/dev.txt . \
		--config-settings wheel.cmake=false --config-settings 'wheel.exclude=moefuse/*'
	echo "$(CURDIR)/src" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/moefuse.pth"
	$(BIN)/python -c "import sys, torch; sys.exit(not (torch.version.cuda or torch.version.hip))" \
		|| $(BIN)/python -m pip install -r requirements/cpu-torch.txt
	touch $@

$(OTHER): requirements/other-versions.txt
$(NEWEST): requirements/newest-transformers.txt
$(NEWEST_TORCH): requirements/newest-torch.txt
$(OTHER) $(NEWEST) $(NEWEST_TORCH): | $(READY)
	rm -rf $@
	$(BIN)/python -m pip install --target $@ -r $<

$(VLLM): requirements/vllm.txt | $(READY)
	rm -rf $@
	$(BIN)/python -m pip install --no-deps --only-binary :all: --target $@ -r $<

$(WRITERS): requirements/writers.txt | $(READY)
	rm -rf $@
	$(BIN)/python -m pip install --no-deps --target $@ -r $<

.PRECIOUS: $(VLLM)-%
$(VLLM)-%: | $(READY)
	$(BIN)/python -m pip install --no-deps --only-binary :all: --target $@ vllm==$*

# The comparison with other libraries: SUITE is serving, training or engine. See benchmarks/peers/README.md.
SUITE ?= serving
PEERS := $(VENV)/peers-$(SUITE)

.PHONY: peers
peers: $(PEERS)/.ready
	PATH="$(abspath $(PEERS))/bin:$$PATH" PYTHONPATH=src:benchmarks python \
		-m $(if $(filter engine,$(SUITE)),peers.engine,peers.run --suite $(SUITE)) --json build/$(SUITE).json $(ARGS)

# SonicMoE comes first, so that a Python older than its 3.12 fails before torch is downloaded.
$(PEERS)/.ready: $(wildcard requirements/peers-*.txt)
	$(PYTHON) -m venv --clear $(PEERS)
	$(if $(filter training,$(SUITE)),$(PEERS)/bin/python -m pip install --no-deps -r requirements/peers-sonicmoe.txt)
	$(PEERS)/bin/python -m pip install -r requirements/peers-$(SUITE:engine=serving).txt
	$(if $(filter serving,$(SUITE)),$(PEERS)/bin/python -m pip install --no-deps -r requirements/peers-newest.txt)
	touch $@
