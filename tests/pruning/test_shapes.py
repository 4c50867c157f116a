import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from distill import DistillError
from distill.families import folder_family
from distill.pruning.shapes import student_shape
from distill.util.units import parse_count, parse_duration, parse_size


def llama_like(kind, hidden, layers, heads, kv_heads, ffn, vocab, **more):
    return {
        "model_type": kind,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        **more,
    }


FALCON_180B = llama_like(
    "falcon", 14848, 80, 232, 8, 0, 65024, num_kv_heads=8, new_decoder_architecture=True
)
TEACHERS = [
    FALCON_180B,
    llama_like("llama", 8192, 80, 64, 8, 28672, 128256),
    llama_like("llama", 960, 32, 15, 5, 2560, 49152, tie_word_embeddings=True),
    llama_like("qwen2", 8192, 80, 64, 8, 29568, 152064),
    llama_like("qwen3", 5120, 64, 64, 8, 25600, 151936),
    {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257},
]


@given(config=st.sampled_from(TEACHERS), percent=st.integers(8, 80), k_quant=st.booleans())
def test_a_student_is_the_size_asked_for_and_can_be_built(config, percent, k_quant):
    family = folder_family(config["model_type"])
    teacher = family.read_config(config)
    student = student_shape(family, teacher, f"{percent}%", k_quant=k_quant)
    assert student.parameters == pytest.approx(teacher.parameters * percent / 100, rel=0.1)
    assert student.hidden % 32 == student.ffn % 32 == student.heads % student.kv_heads == 0
    for size in ("layers", "hidden", "kv_heads", "group", "ffn"):
        assert 0 < getattr(student, size) <= getattr(teacher, size)
    assert family.free_heads or student.heads * student.head_size == student.hidden
    written = transformers.AutoConfig.for_model(**family.write_config(student))
    assert family.read_config(written.to_dict()) == student


def test_falcon_180b_to_7b():
    teacher = folder_family("falcon").read_config(FALCON_180B)
    student = student_shape(folder_family("falcon"), teacher, "7b", k_quant=True)
    assert teacher.parameters == 178_557_088_768
    assert student.parameters == pytest.approx(7e9, rel=0.05)
    assert student.hidden % 256 == student.ffn % 256 == 0 and student.layers >= 20


def test_units():
    assert [parse_size(s, 400) for s in ("7b", "135M", "0.5B", "25%")] == [7e9, 135e6, 5e8, 100]
    assert [parse_duration(s) for s in ("90s", "30m", "2h", 5)] == [90, 1800, 7200, 5]
    assert [parse_count(s) for s in ("200k", "2M", 7)] == [2e5, 2e6, 7]


@pytest.mark.parametrize("text", ["", "0", "-5m", "nan", "1e999", "7 x", "5m5", "0.1"])
def test_nonsense_counts(text):
    with pytest.raises(DistillError):
        parse_count(text)
