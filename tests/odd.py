"""Tiny GGUFs of architectures that we can run but not take apart, and other odd files."""

from functools import partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType

from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import LazyTensor, write_gguf


def rewritten(source, out, architecture="llama", keys=(), dims=(), without=()):
    """A llama with other `keys`, and in each block random tensors of these `dims`."""
    file, rng = GGUFFile(source), np.random.default_rng(0)
    metadata = {k.replace("llama.", f"{architecture}."): v for k, v in file.metadata.items()}
    for key, value in dict(keys).items():
        name = key if key.startswith(("general", "tokenizer")) else f"{architecture}.{key}"
        kinds = {int: GGUFValueType.UINT32, str: GGUFValueType.STRING, bool: GGUFValueType.BOOL}
        metadata[name] = GGUFValue(value, kinds[type(value)])
    arrays = {n: t.floats() for n, t in file.tensors.items() if not any(w in n for w in without)}
    for layer in range(file.get("llama.block_count")):
        for name, size in dict(dims).items():
            arrays[f"blk.{layer}.{name}"] = rng.normal(len(size) == 1, 0.08, size).astype("f4")
    tensors = {
        name: LazyTensor(array.shape, GGMLQuantizationType.F32, partial(np.asarray, array))
        for name, array in arrays.items()
    }
    write_gguf(out, architecture, metadata, tensors)
    return out


def sliding(source, out):
    norms = dict.fromkeys(("post_attention_norm.weight", "post_ffw_norm.weight"), (128,))
    return rewritten(source, out, "gemma2", {"attention.sliding_window": 8}, norms)


def experts(source, out):
    dims = {f"ffn_{name}_exps.weight": (8, 256, 128) for name in ("gate", "up")}
    dims |= {"ffn_down_exps.weight": (8, 128, 256), "ffn_gate_inp.weight": (8, 128)}
    dense = ("ffn_gate.", "ffn_up.", "ffn_down.")
    return rewritten(source, out, "llama", {"expert_count": 8, "expert_used_count": 2}, dims, dense)


def split(source, folder):
    """By the gguf package's own splitter."""
    file = GGUFFile(source)
    writer = gguf.GGUFWriter(folder / "m.gguf", file.architecture, split_max_tensors=14)
    for key, field in file.metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, field.value, field.type, field.sub_type)
    for name, tensor in file.tensors.items():
        writer.add_tensor(name, tensor.floats())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("m-*.gguf"))
