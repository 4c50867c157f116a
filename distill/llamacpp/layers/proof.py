"""Has llama.cpp prove that a cut runs as it should, in a process that a bad file may end."""

import json
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from distill.llamacpp.layers.bypass import Bypass
from distill.llamacpp.layers.cutting import kept_layers
from distill.llamacpp.layers.experts import Kept
from distill.llamacpp.layers.watching import Handler, Node
from distill.llamacpp.model import Model
from distill.util.errors import DistillError

_TOLERANCE = 1e-3  # of the logits' spread


def fault_of(
    whole: Path, dropped: Collection[int], cut: Path, experts: Kept | None = None
) -> str | None:
    """Says why `cut` does not run just as `whole` does with those layers and experts bypassed."""
    command = [sys.executable, "-m", __name__, str(whole), str(cut)]
    gone = json.dumps([[*dropped], [*(experts or {}).items()]])
    done = subprocess.run(
        command, input=gone, capture_output=True, text=True, errors="replace", check=False
    )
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


class _SameWeights:
    """A router's softmax over fewer experts rounds otherwise, which quantised layers blow up.

    So the cut gets the whole model's weights for its experts, wherever its own are next to those.
    """

    def __init__(self) -> None:
        self._weights: dict[int | None, np.ndarray] = {}

    def replay(self, layers: list[int]) -> None:
        known = ((new, self._weights.get(old)) for new, old in enumerate(layers))
        self._weights = {layer: weights for layer, weights in known if weights is not None}

    def handler(self, node: Node) -> Handler | None:
        return self._align if node.kind == "ffn_moe_weights" else None

    def _align(self, node: Node) -> None:
        own = node.read()
        if np.allclose(own, earlier := self._weights.setdefault(node.layer, own), rtol=1e-4):
            node.write(earlier)


def _compare(whole: Path, cut: Path, dropped: list[int], experts: Kept) -> str | None:
    teacher = _Mapped(whole, own_kernel=False)
    tokens = np.random.default_rng(0).integers(teacher.vocab_size, size=8).tolist()
    try:
        student = _Mapped(cut, own_kernel=False)
        threads = llama_cpp.llama_context_default_params().n_threads // 2
        weights = _SameWeights()
        wanted = Bypass(teacher, threads).logits(tokens, dropped, experts, weights)
        weights.replay(kept_layers(teacher.file.depth, dropped))
        logits = Bypass(student, threads).logits(tokens, (), None, weights)
    except DistillError as error:
        return str(error).replace(str(cut), "the result").partition(". Use ")[0]
    kept = kept_layers(teacher.file.depth, dropped)
    if any((old in teacher.windowed) != (new in student.windowed) for new, old in enumerate(kept)):
        return "llama.cpp would give other layers the sliding window"
    allowed = np.isfinite(wanted)  # A suppressed token's logit is not.
    if not np.std(logits[allowed] - wanted[allowed]) <= _TOLERANCE * np.std(wanted[allowed]):
        return "llama.cpp would compute what stays in another way"
    return None


if __name__ == "__main__":
    layers, kept_experts = json.load(sys.stdin)
    print(json.dumps(_compare(Path(sys.argv[1]), Path(sys.argv[2]), layers, dict(kept_experts))))
