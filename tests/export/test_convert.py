import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import transformers
from gguf import GGUFValue, GGUFValueType
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import distill
from distill.export.convert import convert
from distill.export.hf_tokenizer import write_tokenizer
from distill.export.tokenizer import load_vocabulary, tokenizer_keys, vocabulary_keys
from distill.formats.gguf_file import Tensor
from distill.llamacpp import Model
from distill.llamacpp.bindings.quantiser import quantised
from tests import tiny

SENTENCE = "In 2031,  they'd paid $12,345 for   café crème.\n\tdef f(x): return x**2 🙂"


def with_tokenizer_keys(source, out, **changes):
    keys = vocabulary_keys(source) | {f"tokenizer.ggml.{k}": v for k, v in changes.items()}
    convert(source, out, None, match=keys)
    return out


@pytest.mark.parametrize(
    ("quant", "kind", "most"),
    [
        ("F16", "F16", 0.01),
        ("Q8_0", "Q8_0", 0.1),
        ("Q4_0", "Q4_0", 0.7),
        ("Q4_K_M", "Q4_K", 0.7),
        ("Q6_K", "Q6_K", 0.25),
    ],
)
def test_quantisations_load_as_reported(folder_of, tmp_path, quant, kind, most):
    folder = folder_of("llama", hidden_size=256)
    result = distill.export_gguf(folder, tmp_path / "out.gguf", quant=quant.lower())
    assert next(iter(result["types"])) == kind
    assert (
        tiny.error(tiny.llamacpp_logits(tmp_path / "out.gguf"), tiny.transformers_logits(folder))
        < most
    )


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q5_0", "Q4_0"])
@pytest.mark.parametrize("shape", [(3, 64), (1100, 1024), (5, 300, 512)])
def test_a_matrix_in_pieces_is_coded_as_the_gguf_package_codes_it_whole(kind, shape):
    kind = gguf.GGMLQuantizationType[kind]
    matrix = np.random.default_rng(0).integers(-64, 64, shape).astype(np.float32) / 64
    matrix[..., ::32] = -1  # Every block then has an exact scale, however the CPU rounds.
    data = quantised(matrix, kind)
    assert np.array_equal(data, gguf.quantize(matrix, kind).view(np.uint8))
    assert np.array_equal(Tensor(shape, kind, data).floats(), gguf.dequantize(data, kind))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_are_not_quantised(folder_of, tmp_path, value):
    folder = shutil.copytree(folder_of(), tmp_path / "model")
    name = "model.layers.1.mlp.up_proj.weight"
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    tensors = safetensors.torch.load_file(file := folder / index["weight_map"][name])
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    tensors[name][3, 5] = value
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(distill.DistillError, match=r"infinite weights in blk\.1\.ffn_up"):
        distill.export_gguf(folder, tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_a_width_that_defeats_k_quants_is_reported(folder_of, tmp_path, command):
    code, out, err = command(
        "export", folder_of(), "--out", tmp_path / "k.gguf", "--quant", "Q4_K_M"
    )
    assert code == 0 and "divisible by 256" in err and "Q5_0" in out


@pytest.mark.parametrize("quant", ["F32", "Q4_K_M"])
def test_match_pads_and_trims(gguf_of, tmp_path, quant):
    small, padded = (
        gguf_of("qwen2", quant=quant, hidden_size=256, vocab_size=n) for n in (512, 768)
    )
    for draft, target, size in ((small, padded, 768), (padded, small, 512)):
        assert "768 " in distill.check_draft(target, draft)["problems"][0]
        distill.export_gguf(draft, fixed := tmp_path / "fixed.gguf", match=target)
        assert distill.check_draft(target, fixed)["compatible"]
        logits = tiny.llamacpp_logits(fixed)
        assert logits.shape[1] == size and logits.argmax(1).max() < 512
        assert tiny.error(logits[:, :512], tiny.llamacpp_logits(draft)[:, :512]) < 0.15


def test_match_follows_tokens_that_moved(gguf_of, tmp_path):
    order = np.concatenate([np.arange(5), np.random.default_rng(0).permutation(np.arange(5, 512))])
    tokens = [Model(gguf_of()).vocabulary.tokens[i] for i in order]
    target = with_tokenizer_keys(
        gguf_of("qwen2"), tmp_path / "t.gguf", tokens=GGUFValue(tokens, GGUFValueType.ARRAY)
    )
    distill.export_gguf(gguf_of(), tmp_path / "fixed.gguf", match=target)
    logits = tiny.llamacpp_logits(tmp_path / "fixed.gguf", np.argsort(order)[tiny.TOKENS].tolist())
    assert tiny.error(logits, tiny.llamacpp_logits(gguf_of())[:, order]) < 1e-4


def test_check_names_the_token_or_flag_and_match_repairs_it(gguf_of, tmp_path, command):
    draft, tokens = gguf_of(), list(Model(gguf_of()).vocabulary.tokens)
    tokens[500] = "<tool_response>"
    for change, named in (
        ({"tokens": GGUFValue(tokens, GGUFValueType.ARRAY)}, "token 500 is '<tool_response>'"),
        ({"add_bos_token": GGUFValue(True, GGUFValueType.BOOL)}, "add_bos_token is True"),
    ):
        target, fixed = (
            with_tokenizer_keys(draft, tmp_path / "t.gguf", **change),
            tmp_path / "f.gguf",
        )
        code, out, _ = command("check", "--target", target, "--draft", draft)
        assert code == 1 and named in out and "--match" in out
        assert command("export", draft, "--match", target, "--out", fixed)[0] == 0
        assert command("check", "--target", target, "--draft", fixed)[0] == 0
        assert tiny.error(tiny.llamacpp_logits(fixed), tiny.llamacpp_logits(draft)) < 1e-4


def test_export_overwrites_only_its_own_files(folder_of, gguf_of, tmp_path):
    (precious := tmp_path / "notes.gguf").write_text("mine")
    with pytest.raises(distill.DistillError, match="not a GGUF of ours"):
        distill.export_gguf(folder_of(), precious)
    with pytest.raises(distill.DistillError, match="one of the inputs"):
        distill.export_gguf(gguf_of(), gguf_of(), quant="Q4_0")
    assert precious.read_text() == "mine"


def assert_round_trip(folder, vocab_size, tmp_path):
    """The original, llama.cpp with our keys, and the tokenizer rebuilt from those, agree."""
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(SENTENCE).ids
    model = load_vocabulary(tokenizer_keys(folder, vocab_size))
    assert model.tokenize(SENTENCE) == expected
    (rebuilt := tmp_path / "rebuilt").mkdir()
    write_tokenizer(model, rebuilt)
    tokenizer = transformers.AutoTokenizer.from_pretrained(rebuilt)
    assert tokenizer(SENTENCE).input_ids == expected
    assert tokenizer.decode(expected) == SENTENCE
    return model


@pytest.mark.parametrize(
    ("name", "size", "pre"), [("smollm2-135m", 49152, "smollm"), ("distilgpt2", 50257, "gpt-2")]
)
def test_real_tokenizers(pretrained, tmp_path, name, size, pre):
    assert assert_round_trip(pretrained(name), size, tmp_path).file.get("tokenizer.ggml.pre") == pre


def test_sentencepiece_style_tokenizer(folder_of, tmp_path):
    folder = shutil.copytree(folder_of(), tmp_path / "model")
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = [
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        *(f"<0x{b:02X}>" for b in range(256)),
    ]
    trainer = trainers.BpeTrainer(vocab_size=512, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator(tiny.TEXT.split(), trainer)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = spec["added_tokens"][:3]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    assert assert_round_trip(folder, 512, tmp_path).vocabulary.kind == "llama"
