import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader

from distill.formats.quant import QUANTS, Quant
from distill.llamacpp.bindings.quantiser import quantise


@pytest.mark.parametrize("head", [Quant("Q4_K", Type.Q4_K), QUANTS["Q5_K_M"], QUANTS["Q8_0"]])
def test_a_head_takes_any_type_whether_or_not_a_preset_has_its_name(gguf_of, tmp_path, head):
    out = tmp_path / "out.gguf"
    quantise(gguf_of(hidden_size=256), out, QUANTS["Q4_K_S"], head=head)
    types = {tensor.name: tensor.tensor_type for tensor in GGUFReader(out).tensors}
    assert types["token_embd.weight"] == head.type
