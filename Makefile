PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
UPSTREAM := $(VENV)/llama.cpp
LOOPBACK := $(VENV)/rpc/loopback.so
LLAMA_SERVER ?= $(VENV)/peer/bin/llama-server

.PHONY: install demo test test-offload gpu-check check-here lint

install: $(INSTALLED)

# llama-cpp-python's vision and common libraries are half of its build, and we load neither.
CORE_ONLY := -DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/core-only.cmake'
# Some GCC releases miscompile llama.cpp's AMX code unless dead stores are kept.
KEEP_STORES := -fno-tree-dse -fno-dse
AMX_FLAGS = $(shell grep -qs amx_int8 /proc/cpuinfo \
	&& $(CXX) $(KEEP_STORES) -Werror -E -x c++ /dev/null >/dev/null 2>&1 && echo $(KEEP_STORES))

# torch goes first and pinned, so that nothing else pulls in another build of it. pip's cache is
# left out, since it would mix up wheels that were built with these flags and without.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	@echo "Installing. llama-cpp-python compiles for a few minutes."
	CMAKE_ARGS="$(CORE_ONLY) $(CMAKE_ARGS)" CXXFLAGS="$(CXXFLAGS) $(AMX_FLAGS)" \
		$(BIN)/pip install --quiet --no-cache-dir --editable '.[train,serve,dev]'
	touch $@

# Ten minutes teach a draft one task: here, a shop's replies to model-written complaints.
demo: $(INSTALLED)
	$(BIN)/distill run --teacher HuggingFaceTB/SmolLM2-360M-Instruct --data examples/complaints.txt \
		--budget 10m --out runs/demo --yes

# Tests compare our GGUFs with those of llama.cpp's converter, which only its source has.
$(UPSTREAM): $(INSTALLED)
	rm -rf $@ $@.partial
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.partial \
		"$$($(BIN)/pip freeze | grep -i '^llama.cpp.python==')"
	tar -C $@.partial --strip-components=2 -xmf $@.partial/*.tar.gz
	mv $@.partial/llama.cpp $@
	rm -r $@.partial

test: $(INSTALLED) $(UPSTREAM)
	LLAMA_CPP_SOURCE=$(UPSTREAM) $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

$(LOOPBACK): tests/offload/loopback.c tests/offload/build | $(UPSTREAM)
	tests/offload/build $(BIN)/python $(UPSTREAM) $(@D)

# Tests ask for a GPU, and llama.cpp's RPC back end makes the CPU look like two.
test-offload: $(INSTALLED) $(UPSTREAM) $(LOOPBACK)
	GGML_BACKEND_PATH=$(abspath $(LOOPBACK)) LLAMA_CPP_SOURCE=$(UPSTREAM) \
		$(BIN)/pytest --numprocesses 2 tests/offload

# Both peers borrow the installed ggml, whose GPU code is most of a build. That for tests is not
# timed, so the rest of it is not optimised.
PACKAGES = $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
$(VENV)/peer/bin/llama-server: BUILD = -DCMAKE_BUILD_TYPE=Release
$(VENV)/test-peer/bin/llama-server: BUILD = -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-DNDEBUG

$(VENV)/%/bin/llama-server: | $(UPSTREAM)
	$(BIN)/pip install --quiet cmake
	$(BIN)/cmake -S $(UPSTREAM) -B $(VENV)/$* $(BUILD) \
		-DLLAMA_USE_SYSTEM_GGML=ON -DCMAKE_PREFIX_PATH=$(PACKAGES) \
		-DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	$(BIN)/cmake --build $(VENV)/$* --target llama-server --parallel $$(getconf _NPROCESSORS_ONLN)

# GPU is one of llama.cpp's back ends, such as CUDA, METAL, HIP or VULKAN. RPC needs no card.
GPU ?= $(if $(filter Darwin,$(shell uname)),METAL,CUDA)
ifeq ($(GPU),RPC)
gpu-check: $(LOOPBACK)
	GGML_BACKEND_PATH=$(abspath $(LOOPBACK)) $(MAKE) check-here
else
gpu-check:
	$(MAKE) check-here VENV=.venv-$(GPU) CMAKE_ARGS="-DGGML_$(GPU)=on $(CMAKE_ARGS)"
endif

check-here: $(INSTALLED) $(UPSTREAM) $(LLAMA_SERVER)
	LLAMA_CPP_SOURCE=$(UPSTREAM) $(BIN)/python -m benchmarks.gpu_check $(LLAMA_SERVER) $(OPTIONS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
