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
from distill.llamacpp.model import Model
from distill.util.errors import DistillError

_TOLERANCE = 1e-3  # of the logits' spread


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
