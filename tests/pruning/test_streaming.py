import sys
from dataclasses import replace

import gguf
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import distill
from distill.compute.disk_tensors import DiskTensors
from distill.compute.fitting import ridge
from distill.export.student import write_student
from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import LazyTensor
from distill.formats.safetensors_file import write_safetensors
from distill.llamacpp import Model
from distill.models.weights import Weights
from tests import tiny


@pytest.mark.parametrize("kind", ["llama", "falcon-40b", "gpt2"])
@given(rows=st.lists(st.integers(0, 63), min_size=1))
def test_rows_are_those_of_the_whole_tensor(folder_of, gguf_of, kind, rows):
    for weights in (Weights(folder_of(kind)), Weights(gguf_of(kind, quant="Q8_0"))):
        for name in ("1.k.weight", "0.down.weight", "norm.weight"):
            assert np.array_equal(weights.read(name, np.array(rows)), weights.read(name)[rows])


def test_the_library_reads_what_we_write(tmp_path):
    arrays = {
        "odd": np.ones((3, 1), np.float32),
        "ids": np.arange(5),
        "turned": np.eye(2, 3, 1, "f").T,
    }
    types = {"f": gguf.GGMLQuantizationType.F32, "i": gguf.GGMLQuantizationType.I64}
    pending = {n: LazyTensor(a.shape, types[a.dtype.kind], a.view) for n, a in arrays.items()}
    write_safetensors(tmp_path / "x", pending)
    np.testing.assert_equal(load_file(tmp_path / "x"), arrays)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_that_were_read_are_no_longer_resident(folder_of, gguf_of):
    for path in (folder_of(seed=7), gguf_of(seed=7)):
        weights = Weights(path)
        for name in weights.shape.tensors():
            weights.read(name)
        maps = [m for m in psutil.Process().memory_maps() if m.path.startswith(str(path))]
        assert maps and sum(m.rss for m in maps) < weights.shape.parameters / 10


def test_disk_tensors_come_back_and_leave_no_file(tmp_path):
    stored, tensors = (
        DiskTensors(tmp_path),
        {"a": torch.rand(3, 5).T, "b": torch.rand(7).bfloat16()},
    )
    for name, tensor in tensors.items():
        stored[name] = tensor
        assert all(torch.equal(stored[key], tensors[key]) for key in stored)
    assert len(stored) == 2 and not [*tmp_path.iterdir()]


@given(st.integers(1, 200))
def test_a_fit_does_not_depend_on_its_batches(size):
    torch.manual_seed(0)
    x, truth, weights = torch.randn(200, 6), torch.randn(4, 6), torch.rand(200)
    batches = zip(x.split(size), (x @ truth.T).split(size), weights.split(size), strict=True)
    held_out = [(torch.eye(6), truth.T, torch.ones(6))]
    fitted = ridge(batches, held_out, 0 * truth)
    at_once = ridge([(x, x @ truth.T, weights)], held_out, 0 * truth)
    assert torch.allclose(fitted, at_once, atol=1e-4)
    assert torch.allclose(fitted, truth, atol=0.05)


@given(st.integers(1, 60), st.floats(0, 10), st.floats(0, 3))
def test_a_fit_is_never_worse_than_the_inherited_weights(rows, noise, harm):
    torch.manual_seed(rows)
    x, unseen, truth = torch.randn(rows, 16), torch.randn(50, 16), torch.randn(4, 16)
    prior = truth + harm * torch.randn(4, 16)
    noisy = x, x @ truth.T + noise * torch.randn(rows, 4), torch.ones(rows)
    fitted = ridge([noisy], [(unseen, unseen @ truth.T, torch.ones(50))], prior)
    assert (unseen @ (fitted - truth).T).norm() <= (unseen @ (prior - truth).T).norm() + 1e-4


def test_a_25_fold_cut_of_a_split_quantised_falcon(folder_of, gguf_of, tmp_path):
    """Everything that is cut was idle, so the student must still be the teacher."""
    sizes = {"hidden_size": 512, "num_attention_heads": 16, "num_kv_heads": 4}
    whole = Weights(folder_of("falcon-40b", **sizes))
    narrow = Weights(folder_of("falcon-40b", num_hidden_layers=2, num_attention_heads=4))
    # Each channel is there four times over, which leaves LayerNorm's mean and variance alone.
    copies, heads = np.tile(np.arange(128), 4), np.r_[32:64, 96:128, 256:288, 352:384]
    places = {"q": heads, "o": heads, "k": np.r_[0:32, 64:96], "v": np.r_[0:32, 64:96]}

    def widened(name):
        wide, (layer, _, part) = np.zeros_like(whole.read(name)), name.partition(".")
        if layer in ("1", "2"):
            return wide
        small = narrow.read(name.replace("3.", "1."))
        if small.ndim == 1 or layer == "embed":
            return small[..., copies] / (4 if layer == "norm" else 1)
        at = places.get(part.partition(".")[0], np.arange(0, 2048, 4))
        if part in ("o.weight", "down.weight"):
            wide[:, at] = small[copies]
        else:
            wide[at] = small[:, copies] / 4
        return wide

    tokenizer, expected = Model(gguf_of()), tiny.transformers_logits(narrow.path)
    write_student(tmp_path / "wide", whole.family, whole.shape, widened, tokenizer, whole.path)
    assert tiny.error(tiny.transformers_logits(tmp_path / "wide"), expected) < 1e-3
    distill.export_gguf(tmp_path / "wide", tmp_path / "wide.gguf", quant="Q8_0")
    teacher = Weights(split(tmp_path / "wide.gguf"))
    shape = replace(narrow.shape, norm_eps=teacher.shape.norm_eps)
    assert len(teacher.gguf.parts) > 2 and teacher.shape.parameters > 25 * shape.parameters
    made = tiny.cut(teacher, shape, tmp_path, 48)
    write_student(tmp_path / "cut", whole.family, shape, made.read, tokenizer, whole.path)
    distill.export_gguf(tmp_path / "cut", tmp_path / "cut.gguf", quant="F32")
    assert tiny.error(tiny.llamacpp_logits(tmp_path / "cut.gguf"), expected) < 0.2


def split(path):
    """By the gguf package's own writer."""
    file = GGUFFile(path)
    writer = gguf.GGUFWriter(path.with_stem("split"), file.architecture, split_max_tensors=10)
    for key, field in file.metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, field.value, field.type, field.sub_type)
    for name, tensor in file.tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob("split-*.gguf"))
