import os

import pytest

from distill.llamacpp.devices import has_gpu


@pytest.fixture(scope="package", autouse=True)
def gpu():
    if not has_gpu():
        assert "GGML_BACKEND_PATH" not in os.environ
        pytest.skip("llama.cpp has no GPU; `make test-offload` gives it one")
