import pytest

from distill.llamacpp import kernel


@pytest.fixture(scope="module", params=kernel.suitable())
def kind(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(kernel.SWITCH, request.param)
        assert kernel.in_use() == request.param
        yield request.param
