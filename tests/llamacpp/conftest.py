import pytest

from distill.kernel import building, layout
from distill.llamacpp import kernel
from distill.llamacpp.kernel.workspace import attention_unit, product_unit


@pytest.fixture(scope="module", params=kernel.suitable())
def kind(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(kernel.SWITCH, request.param)
        assert kernel.in_use() == request.param
        yield request.param


@pytest.fixture(scope="module")
def every_product(kind):
    """Compiling them together takes half of the time."""
    building.build(kind, map(product_unit, (*layout.QUANTISED, *layout.FLOATS)))


@pytest.fixture(scope="module")
def every_cache(kind):
    building.build(kind, [attention_unit(name, name, True) for name in layout.CACHES])
