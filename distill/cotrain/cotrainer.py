"""Co-trains in a hand-written loop."""

import math
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distill.cotrain.samples import samples_of
from distill.export.student import TOKENIZER_FILES, in_vocabulary, write_student
from distill.export.tokenizer import load_vocabulary, tokenizer_keys
from distill.formats.samples import Sample
from distill.methods.align import Align
from distill.models.fingerprint import model_fingerprint
from distill.models.locating import locate
from distill.models.weights import open_model
from distill.train import checkpoint
from distill.train.model import ModelLearner
from distill.train.recipe import rate_at
from distill.train.stream import grouped
from distill.util.errors import DistillError
from distill.util.files import atomic, cache_home, digest, scratch_folder, write_json
from distill.util.progress import note

FORMAT = 1

_MARK = "cotraining.json"
_STATE = "checkpoint.safetensors"


class CoTrainer:
    """Distils `draft` toward `target` as that trains, from the logits that it computes anyway.

    `target` is a transformers causal model, and `draft` any smaller model that `run --student`
    takes. Call `step` after each step of your optimiser. With `steps`, the draft's learning rate
    falls to zero over that many. `tokenizer` is needed unless it lies beside the target's weights.

    It only reads from the target, and draws on none of the global random generators.
    """

    def __init__(
        self,
        target: torch.nn.Module,
        draft: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        steps: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        began = time.monotonic()
        self._steps = steps
        stack = ExitStack()
        scratch = stack.enter_context(scratch_folder(cache_home()))
        self._remove_scratch = weakref.finalize(self, stack.close)
        where = torch.device(device or next(target.parameters()).device)
        start, frozen, fingerprint = _start(target, Path(draft), tokenizer, scratch)
        with torch.random.fork_rng([]):
            self._student = ModelLearner(start, where, frozen)
        self._optimiser = self._student.optimiser()
        self._state = checkpoint.TrainState(start=fingerprint)
        self._samples: list[Sample] = []
        self._hook = target.register_forward_hook(self._watch, with_kwargs=True)
        self._state.stepping_seconds = time.monotonic() - began

    @property
    def seconds(self) -> float:
        """Gives the time that it has added to training."""
        return self._state.stepping_seconds

    def step(self) -> float | None:
        """Learns from the target's passes since the last step. Returns the KL, if it had any."""
        samples = self._samples
        self._samples = []
        student = self._student
        state = self._state
        samples = [s[: student.context] for s in samples if s["role"][: student.context].any()]
        state.step += 1
        if not samples:
            return None
        with self._timed(), torch.enable_grad():
            rng = np.random.default_rng(state.step)
            batches = grouped(samples, student.batch_tokens)
            loss = float(torch.stack([student.learn(batch, rng) for batch in batches]).mean())
            gradients = (w.grad for w in student.trained.values() if w.grad is not None)
            if math.isfinite(loss) and torch.nn.utils.get_total_norm(gradients).isfinite():
                done = (state.step - 1) / self._steps if self._steps else 0
                self._optimiser.step(rate_at(Align.recipe.rate, state.step - 1, min(done, 1)))
                state.tokens += sum(map(len, samples))
            for weight in student.trained.values():
                weight.grad = None
        return loss

    def save_state(self, folder: str | os.PathLike[str]) -> None:
        """Saves the draft and its optimiser into a folder of your checkpoint."""
        groups = {"weights": self._student.trained, "adam": self._optimiser.state()}
        checkpoint.save(Path(folder, _STATE), self._state, groups, set(), private=True)

    def load_state(self, folder: str | os.PathLike[str]) -> None:
        """Make this object with the same `draft` as the one that saved."""
        checkpoint.verify(Path(folder, _STATE))
        state, group = checkpoint.load(Path(folder, _STATE), set())
        stored = group("weights")
        weights = self._student.trained
        state.start = state.start or self._state.start  # Before format 4 it was not kept.
        if state.start != self._state.start or _sizes(stored) != _sizes(weights):
            raise DistillError(
                f"{folder} holds another draft's state. Give the same draft and tokenizer."
            )
        with torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(stored[name])
        self._optimiser.restore(group("adam"))
        self._state = state
        self._samples = []

    def save_draft(self, folder: str | os.PathLike[str]) -> None:
        """Writes a transformers folder, which `distill export` takes. Only you can read it."""
        require_replaceable(out := Path(folder))
        if not self._state.tokens:
            note(f"warning: {out} is the untrained draft: no step had text and a finite loss.")
        with atomic(out, TOKENIZER_FILES, private=True) as scratch:
            self._student.save(scratch)
            counts = {"steps": self._state.step, "tokens": self._state.tokens}
            write_json(scratch / _MARK, {"format": FORMAT, **counts, "seconds": self.seconds})

    def close(self) -> None:
        """Stops watching the target. Save the draft first."""
        self._hook.remove()
        self._remove_scratch()

    def _watch(self, target: Any, args: Any, options: dict[str, Any], output: Any) -> None:
        if not (target.training and torch.is_grad_enabled()):
            return
        inputs = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | options
        if isinstance(output, tuple):
            logits = next((x for x in output if torch.is_tensor(x) and x.dim() == 3), None)
        else:
            logits = output.get("logits")
        with self._timed():
            self._samples += samples_of(inputs, logits, len(self._student.head))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._state.stepping_seconds += time.monotonic() - began


def require_replaceable(folder: Path) -> None:
    if folder.exists() and not (folder / _MARK).exists():  # noqa: SIM102
        if folder.is_file() or any(folder.iterdir()):
            raise DistillError(f"{folder} exists and is not a draft of ours. Choose another.")


def _sizes(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _start(target: Any, draft: Path, tokenizer: Any, scratch: Path) -> tuple[Path, int, str]:
    """Writes the draft in the target's vocabulary.

    It also gives the number of layers to leave frozen, and a fingerprint of what it read.
    """
    config = getattr(target, "module", target).config
    if tokenizer is not None:
        tokenizer.save_pretrained(words := scratch / "tokenizer")
    elif config.name_or_path:
        words = locate(config.name_or_path, weights=False)
    else:
        raise DistillError("the target's tokenizer is not known. Pass it as tokenizer=.")
    vocabulary = load_vocabulary(tokenizer_keys(words, config.vocab_size), "the target")
    locate(draft)
    source = open_model(draft)
    shape, read = in_vocabulary(vocabulary, source, source.shape, source.read)
    start = scratch / "start"
    write_student(
        start, source.family, shape, read, vocabulary, words, sources=[source.path, words]
    )
    fingerprint = digest(model_fingerprint(source.path), vocabulary.vocabulary.tokens)
    return start, shape.layers // 2, fingerprint
