import os

import llama_cpp
import pytest

from distill.llamacpp.bindings import library
from distill.llamacpp.devices.gpus import has_gpu
from tests.drafts import pair  # noqa: F401


@pytest.fixture(scope="package", autouse=True)
def gpu():
    if not has_gpu():
        assert "GGML_BACKEND_PATH" not in os.environ
        pytest.skip("llama.cpp has no GPU; `make test-offload` gives it one")


@pytest.fixture
def logged():
    """Gives the lines that llama.cpp logs during a call."""
    lines = []
    log = llama_cpp.llama_log_callback(lambda level, text, _: lines.append(text.decode()))

    def during(call):
        lines.clear()
        call()
        return lines

    library.prepare()
    llama_cpp.llama_log_set(log, None)
    yield during
    llama_cpp.llama_log_set(library._keep_errors, None)
