"""Our files against llama.cpp's own converter. LLAMA_CPP_SOURCE says where its source is."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import distill
from distill.export.hf_tokenizer import write_tokenizer
from distill.export.tokenizer import PROBES
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model
from distill.models.weights import Weights

SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))

pytestmark = pytest.mark.skipif(
    "LLAMA_CPP_SOURCE" not in os.environ, reason="`make test` fetches llama.cpp's source for this"
)


def without_mask_buffers(folder, copy):
    """GPT-2 checkpoints store their causal masks, and the upstream converter stops at those."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(".attn.bias")}
    save_file(kept, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize("name", ["smollm2-135m", "distilgpt2"])
def test_tensors_and_tokenizer_equal_the_upstream_converters(name, pretrained, tmp_path):
    folder, ours, theirs = pretrained(name), tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    source = without_mask_buffers(folder, tmp_path / name)
    converter = [sys.executable, SOURCE / "convert_hf_to_gguf.py", source, "--outtype", "f16"]
    subprocess.run([*converter, "--outfile", theirs], check=True)
    distill.export_gguf(folder, ours, quant="F16")

    mine, upstream = GGUFFile(ours), GGUFFile(theirs)
    assert mine.tokenizer_keys().keys() == upstream.tokenizer_keys().keys()
    for key, value in upstream.metadata.items():
        if not key.startswith("general."):
            assert bool(mine.metadata[key] == value), key
    expected = {tensor.name: tensor for tensor in gguf.GGUFReader(theirs).tensors}
    assert mine.tensors.keys() == expected.keys()
    for name, tensor in mine.tensors.items():
        assert (tensor.type, tensor.dims) == (expected[name].tensor_type, expected[name].data.shape)
        assert np.array_equal(tensor.data, expected[name].data.view(np.uint8)), name


def test_a_student_gets_gemma_4s_tokenizer(tmp_path):
    model = Model(SOURCE / "models/ggml-vocab-gemma-4.gguf", vocab_only=True)
    write_tokenizer(model, tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for text in PROBES:
        assert tokenizer.encode(text, add_special_tokens=False).ids == model.tokenize(text)


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_a_head_equals_the_upstream_converters(pretrained, tmp_path, method):
    teacher, student = pretrained("smollm2-135m"), tmp_path / "run/student"
    distill.run(teacher, method=method, tokens="1k", out=student.parent, until="train")
    converter = [sys.executable, SOURCE / "convert_hf_to_gguf.py", student, "--outtype", "f16"]
    theirs, ours = tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
    subprocess.run([*converter, "--target-model-dir", teacher, "--outfile", theirs], check=True)
    distill.export_gguf(student, ours, quant="F16")

    mine, upstream = GGUFFile(ours), GGUFFile(theirs)
    for key, field in upstream.metadata.items():
        if key.startswith((f"{mine.architecture}.", "tokenizer.ggml.mask")):
            assert mine.get(key) == field.value, key
    assert mine.tensors.keys() == upstream.tensors.keys()
    for name, tensor in mine.tensors.items():
        assert np.array_equal(tensor.data, upstream.tensors[name].data), name


@pytest.mark.parametrize("kind", ["smollm3", "granite", "granite-moe", "qwen3-moe", "gemma3"])
def test_a_tiny_models_tensors_equal_the_upstream_converters(kind, converted):
    theirs = GGUFFile(converted / f"{kind}.gguf")
    ours = converted / f"{kind}.ours"
    distill.export_gguf(converted / kind, ours, quant="F32")
    tensors = GGUFFile(ours).tensors
    assert (GGUFFile(ours).architecture, tensors.keys()) == (
        theirs.architecture,
        theirs.tensors.keys(),
    )
    for name, tensor in tensors.items():
        np.testing.assert_allclose(tensor.floats(), theirs.tensors[name].floats(), 1e-6, 1e-7)
    mine, upstream = Weights(ours), Weights(theirs.parts[0])
    for name in mine.shape.tensors():
        np.testing.assert_allclose(mine.read(name), upstream.read(name), 1e-6, 1e-7)
