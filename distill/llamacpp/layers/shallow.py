"""Writes a GGUF without some of its layers, and has llama.cpp prove that it runs as it should.

llama.cpp derives much from a layer's number, and some things from the depth. The keys here restate
what can be restated. The proof catches the rest, in a process of its own, which a bad file may end.
"""

import json
import subprocess
import sys
from collections.abc import Collection
from math import lcm
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGUFValue, GGUFValueType

from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import write_gguf
from distill.llamacpp.bindings.architectures import ROPELESS_EVERY
from distill.llamacpp.layers.bypass import Bypass
from distill.llamacpp.layers.skipping import kept_layers, kept_parts, lazy_tensors
from distill.llamacpp.model import Model
from distill.util.errors import DistillError

_PERIODS = ("interleave_moe_layer_step", "moe_every_n_layers", "rescale_every_n_layers")
_TOLERANCE = 1e-3  # of the logits' spread


def period_of(file: GGUFFile) -> int:
    """Layers keep their kinds only if they are dropped so many at a time."""
    stated = (file.setting(key) or 1 for key in _PERIODS)
    return lcm(ROPELESS_EVERY.get(file.architecture, 1), *stated)


def write_without(model: Model, dropped: Collection[int], path: Path) -> None:
    """Every tensor that stays is copied byte for byte."""
    file = model.file
    metadata, tensors = kept_parts(file, dropped)
    kept = kept_layers(file.setting("block_count"), dropped)

    def restate(key: str, flags: list[bool]) -> None:
        """A pattern that still holds is left as it was, for the sake of older llama.cpps."""
        own = [flags[layer] for layer in kept]
        if own != flags[: len(own)] and not isinstance(file.setting(key), list):
            flagged = GGUFValue(own, GGUFValueType.ARRAY, GGUFValueType.BOOL)
            metadata[f"{file.architecture}.{key}"] = flagged

    layers = range(file.setting("block_count"))
    restate("attention.sliding_window_pattern", [layer in model.windowed for layer in layers])
    if interval := file.setting("full_attention_interval"):
        recurrent = [layer < file.depth and bool((layer + 1) % interval) for layer in layers]
        restate("attention.recurrent_layers", recurrent)
    if dense := metadata.get(key := f"{file.architecture}.leading_dense_block_count"):
        metadata[key] = GGUFValue(sum(layer < dense.value for layer in kept), dense.type)
    write_gguf(path, file.architecture, metadata, lazy_tensors(tensors))


def fault_of(whole: Path, dropped: Collection[int], cut: Path) -> str | None:
    """Says why `cut` does not run just as `whole` does with those layers bypassed."""
    command = [sys.executable, "-m", __name__, str(whole), json.dumps([*dropped]), str(cut)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        return "llama.cpp stops on the result"
    fault: str | None = json.loads(done.stdout.splitlines()[-1])
    return fault


class _Mapped(Model):
    """It takes no memory beside the pages of its file."""

    def _open(self, params: llama_cpp.llama_model_params) -> Any:
        params.use_extra_bufts = False
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP
        return super()._open(params)


def _compare(whole: Path, dropped: list[int], cut: Path) -> str | None:
    teacher = _Mapped(whole, own_kernel=False)
    tokens = np.random.default_rng(0).integers(teacher.vocab_size, size=8).tolist()
    try:
        student = _Mapped(cut, own_kernel=False)
        threads = llama_cpp.llama_context_default_params().n_threads // 2
        wanted = Bypass(teacher, threads).logits(tokens, dropped)
        logits = Bypass(student, threads).logits(tokens)
    except DistillError as error:
        return str(error).replace(str(cut), "the result").partition(". Use ")[0]
    kept = kept_layers(teacher.file.depth, dropped)
    if any((old in teacher.windowed) != (new in student.windowed) for new, old in enumerate(kept)):
        return "llama.cpp would give other layers the sliding window"
    allowed = np.isfinite(wanted)  # A suppressed token's logit is not.
    if not np.std(logits[allowed] - wanted[allowed]) <= _TOLERANCE * np.std(wanted[allowed]):
        return "llama.cpp would compute the layers that stay in another way"
    return None


if __name__ == "__main__":
    print(json.dumps(_compare(Path(sys.argv[1]), json.loads(sys.argv[2]), Path(sys.argv[3]))))
