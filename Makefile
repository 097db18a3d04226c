# Each target does all of its own set-up, in .venv and build. `make LLAMA_CPP_DIR=...` builds on a tree of your own,
# and `make CMAKE_ARGS=-DGGML_CUDA=ON` for an NVIDIA GPU.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
OWN_PATH := $(PATH)
export PATH := $(VENV)/bin:$(PATH)
# Lets ccache, if it is installed, serve one clone from another's objects.
export CCACHE_BASEDIR := $(CURDIR)

C_FILES = $(shell find ggml_paged cmake cpp cuda tests examples -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.h')

.PHONY: demo serve release test-release test haproxy chromium test-differential test-agents test-data test-forks test-upstream test-vulkan test-cuda-build fuzz install wheel cuda-check cuda-kit lint lint-workflows format clean

# `make demo` builds only the engine, and `make serve` adds llama.cpp's programs. Both build our kernels for this
# processor alone, and neither takes away what has been built already. Any other target builds everything.
FULL := $(filter-out demo serve,$(MAKECMDGOALS))$(wildcard build/bin/ggml-paged-test-api)
TOOLS := $(FULL)$(filter serve,$(MAKECMDGOALS))$(wildcard build/bin/llama-server)
PARTS := -DGGML_PAGED_TOOLS=$(if $(TOOLS),ON,OFF) -DGGML_PAGED_TESTS=$(if $(FULL),ON,OFF) \
    -DGGML_PAGED_NATIVE=$(if $(FULL),OFF,ON)

demo: install
	$(VENV)/bin/ggml-paged demo

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
serve: install
	$(VENV)/bin/ggml-paged serve -m "$(MODEL)"

# Files run side by side, so a thread that waits must leave its core to the others.
test: haproxy chromium wheel $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(PYTEST_ARGS)

# The tests run `serve --replicas` behind HAProxy, and the server's page in Chromium. Only root can install those.
haproxy chromium:
	@PATH="$$PATH:/usr/local/sbin:/usr/sbin" command -v $@ >/dev/null || \
	    { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq --no-install-recommends $@; } || \
	    { echo "The tests need the package $@: sudo apt-get install $@" >&2; exit 1; }

# The long form: 4,000 of the server's answers for each kind of model, and 1,000 of the engine's.
test-differential: install $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -rP -m slow --numprocesses=auto tests/differential/test_differential.py $(PYTEST_ARGS)

# The long form: TRACES coding agents' traces for each kind of model and each budget, beside stock.
test-agents: install $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -rP -m slow --numprocesses=auto tests/agents $(PYTEST_ARGS)

# Real models through llama.cpp's converter, and Ray Data. They get an environment of their own, which has torch.
test-data: wheel
	$(PYTHON) -m venv build/data
	build/data/bin/pip uninstall --quiet --yes ggml-paged
	build/data/bin/pip install --quiet "$$(ls dist/ggml_paged-*-linux_*.whl)[convert,tables]" pillow pytest "ray[data]" sentence-transformers
	build/data/bin/pytest -rP tests/data/test_*.py $(PYTEST_ARGS)

# llama.cpp's own server tests, in stock and under the flag.
test-upstream: install $(VENV)/.dev
	$(VENV)/bin/pip install --quiet prometheus-client requests wget
	$(VENV)/bin/pytest -rP tests/upstream/test_upstream.py $(PYTEST_ARGS)

# Builds other versions of llama.cpp, and for other systems, in build/forks.
test-forks: wheel $(VENV)/.dev
	$(VENV)/bin/pip install --quiet "ziglang==0.15.*"
	$(VENV)/bin/pytest -rPs tests/forks/test_*.py $(PYTEST_ARGS)

# The kernels for each default architecture, with the nvcc on the PATH.
test-cuda-build: install $(VENV)/.dev
	$(VENV)/bin/pytest -rP -m slow tests/cuda/test_cuda_build.py $(PYTEST_ARGS)

# Needs micromamba. shaderc has a prefix of its own, because it needs other versions of Mesa's dependencies.
VULKAN := $(CURDIR)/build/vulkan
test-vulkan: install $(VENV)/.dev $(VULKAN)/.sdk
	$(VENV)/bin/cmake -S tests/vulkan -B $(VULKAN) -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
	    -DMAIN_BUILD=$(CURDIR)/build -DCMAKE_PREFIX_PATH=$(VULKAN)/sdk -DVulkan_GLSLC_EXECUTABLE=$(VULKAN)/shaderc/bin/glslc
	$(VENV)/bin/cmake --build $(VULKAN)
	$(VENV)/bin/pytest tests/vulkan/test_vulkan.py $(PYTEST_ARGS)

$(VULKAN)/.sdk:
	micromamba create -y -q -p $(VULKAN)/sdk -c conda-forge mesa-lavapipe libvulkan-headers libvulkan-loader spirv-headers
	micromamba create -y -q -p $(VULKAN)/shaderc -c conda-forge shaderc=2026.2
	touch $@

# Needs clang and its libFuzzer. The inputs that it keeps, and any that fail, are in build/fuzz.
FUZZ_SECONDS ?= 600
FUZZ_FLAGS := -O1 -g1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
fuzz: install
	CC=clang CXX=clang++ $(VENV)/bin/cmake -S tests/sanitized -B build/fuzz -G Ninja -DCMAKE_CXX_FLAGS="$(FUZZ_FLAGS)"
	$(VENV)/bin/cmake --build build/fuzz --target ggml-paged-fuzz-calls ggml-paged-fuzz-store
	cd build/fuzz && mkdir -p calls store && printf '%s\n' calls store | \
	    xargs -P 2 -I % env bin/ggml-paged-fuzz-% % -max_total_time=$(FUZZ_SECONDS) -timeout=60 -max_len=2048 -len_control=5

# CMake runs first for its progress lines, which pip would hide. pip then finds nothing left to compile.
install: $(VENV)/.build
	@echo "Building. The first time takes some minutes; docs/install.md says how many."
	$(VENV)/bin/cmake -S . -B build -G Ninja --log-level=ERROR -DPython_EXECUTABLE=$(VENV)/bin/python \
	    $(PARTS) -DLLAMA_CPP_DIR="$(abspath $(LLAMA_CPP_DIR))" $(CMAKE_ARGS)
	$(VENV)/bin/cmake --build build
	$(VENV)/bin/pip install --quiet --no-build-isolation --config-settings=build-dir=build --editable .

wheel: install
	rm -f dist/ggml_paged-*-linux_*.whl
	$(VENV)/bin/pip wheel --quiet --no-deps --no-build-isolation --config-settings=build-dir=build --wheel-dir=dist .

# Builds in build-release, for every x86-64 processor, and leaves a wheel, an sdist and the programs in dist.
release: $(VENV)/.build
	$(VENV)/bin/pip install --quiet "auditwheel>=6" build patchelf
	$(VENV)/bin/python tools/release.py

# Tries those files as their users would, also on older processors. Needs the package qemu-user.
test-release: release install $(VENV)/.dev
	RELEASE=1 $(VENV)/bin/pytest -rP tests/release/test_release.py tests/install/test_wheel.py $(PYTEST_ARGS)

# For a machine with a GPU; see docs/cuda.md. It builds in build-cuda. EMULATOR=1 rehearses it with no GPU.
cuda-check: $(if $(EMULATOR),install $(VENV)/.dev)
	PYTHONPATH="tools:$$PYTHONPATH" $(if $(EMULATOR),$(VENV)/bin/python,PATH="$(OWN_PATH)" $(PYTHON)) -m cuda_check $(STAGES) $(if $(EMULATOR),--emulator) \
	    --llama-cpp="$(abspath $(LLAMA_CPP_DIR))" --cmake-args="$(CMAKE_ARGS)" \
	    $(if $(MINUTES),--minutes=$(MINUTES)) $(if $(COPY_TO),--copy-to="$(COPY_TO)") $(CHECK_ARGS)

# What cuda-check needs on a machine with no network, whose Python is KIT_PYTHON and whose CUDA is KIT_CUDA.
KIT_PYTHON ?= 3.12
KIT_CUDA ?= 13.0
cuda-kit: install
	PYTHONPATH=tools $(VENV)/bin/python -m cuda_check.kit $(KIT_PYTHON) $(KIT_CUDA)

# clang-tidy leaves out the sources for Windows, whose headers it lacks. Its static analyser stops after ANALYZER_NODES
# states of a function. Clang's default of 225000 takes twice as long.
ANALYZER_NODES ?= 25000
lint: install $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(C_FILES)
	find cpp tests -name '*.cpp' -not -path '*/windows/*' | xargs -P "$$(getconf _NPROCESSORS_ONLN)" -n 1 $(VENV)/bin/clang-tidy --quiet -p build \
	    $(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_NODES))

# Needs micromamba.
lint-workflows: build/actionlint/bin/actionlint
	$< .github/workflows/*.yml

build/actionlint/bin/actionlint:
	micromamba create -y -q -p $(CURDIR)/build/actionlint -c conda-forge actionlint

format: $(VENV)/.dev
	$(VENV)/bin/ruff format .
	@$(VENV)/bin/clang-format -i $(C_FILES)

clean:
	rm -rf build build-cuda build-release cuda-kit dist $(VENV)

$(VENV)/.build: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "pip>=23.1" "scikit-build-core>=0.12" cmake ninja
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.build
	$(VENV)/bin/pip install --quiet --requirement requirements-dev.txt
	touch $@
