"""Gemma 4's assistant attends to the target's own KV cache, and keeps none."""

import numpy as np

from distill.decode.drafters import Drafter, guess_from
from distill.decode.sampling import Guess, Sampler
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, Slot
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.passes import Feed, Kind, Output, Passes, alone
from distill.llamacpp.contexts.states import NEXTN
from distill.util.errors import WrongTarget

_WITH_STATE = Kind(vectors="state")


def require_same_attention(head: Model, target: Model) -> None:
    own, theirs = (_attention_sizes(model.file) for model in (head, target))
    if own != theirs:
        problem = f"its attention has the sizes {own}, and the target's has {theirs}"
        raise WrongTarget(target.name, head.name, [problem])


def _attention_sizes(file: GGUFFile) -> list[int]:
    """Gives the head sizes, and the KV heads of the last local and global layers."""
    sizes = [file.setting(f"attention.key_length{kind}") for kind in ("_swa", "")]
    return sizes + np.resize(np.ravel(file.setting("attention.head_count_kv"))[-2:], 2).tolist()


class AssistantDrafter(Drafter):
    """`target` must hold a prefix of every context given."""

    def __init__(self, head: DraftSlot, target: Slot) -> None:
        self._head = head
        self._target = target
        self._chain: tuple[int, np.ndarray] | None = None  # the next token to read, and its state

    def align(self, context: list[int], settled: int) -> None:
        self._chain = None

    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        output = yield from self._output(context)
        return guess_from(output, self._target.vocab_size, sampler) if output else None

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        """It sees all that the target holds, so the target goes back, and then reads on again."""
        probs = np.zeros((rows, self._target.vocab_size), np.float32)
        held = list(self._target.tokens)
        for row in reversed(range(rows)):
            end = len(context) - rows + row + 1
            self._target.rewind(end - 1)
            self._chain = None
            if output := alone(self._output(context[:end])):
                logits = output.spread(probs.shape[1])[0]
                probs[row, : len(logits)] = sampler.probs(logits)
        self._target.feed_for_states(held[len(self._target.tokens) :])
        return probs

    def _output(self, context: list[int]) -> Passes[Output | None]:
        """Every guess stands just after the target's last token."""
        self._target.context.settle()
        if not (known := len(self._target.tokens)):
            return None
        start, state = self._chain or (known, self._target.states.at([NEXTN], known - 1, known))
        output = None
        for token in context[start:]:
            output = yield Feed(self._head.slot, [token], 1, state, _WITH_STATE, position=known)
            state = self._head.own_states(output)
        self._chain = len(context), state
        return output
