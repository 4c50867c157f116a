# llama-cpp-python forces this on in the cache, which only a plain variable overrides.
set(LLAMA_BUILD_COMMON OFF)
