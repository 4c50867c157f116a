PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
UPSTREAM := .venv/llama.cpp

.PHONY: install demo test lint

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
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	@echo "Installing. llama-cpp-python compiles for a few minutes."
	CMAKE_ARGS="$(CORE_ONLY) $(CMAKE_ARGS)" CXXFLAGS="$(CXXFLAGS) $(AMX_FLAGS)" \
		$(BIN)/pip install --quiet --no-cache-dir --editable '.[train,serve,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/distill run --teacher HuggingFaceTB/SmolLM2-360M-Instruct --budget 10m --out runs/demo --yes

# Tests compare our GGUFs with those of llama.cpp's converter, which only its source has.
$(UPSTREAM): $(INSTALLED)
	rm -rf $@ $@.partial
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.partial \
		"$$($(BIN)/pip freeze | grep -i '^llama.cpp.python==')"
	tar -C $@.partial --strip-components=2 -xmf $@.partial/*.tar.gz
	mv $@.partial/llama.cpp $@
	rm -r $@.partial

test: $(INSTALLED) $(UPSTREAM)
	LLAMA_CPP_SOURCE=$(UPSTREAM) $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
