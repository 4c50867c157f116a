"""A DFlash draft guesses a block of masked tokens in one pass.

Its cache is filled from the target's states. DSpark and DFlash 2 also let each guess depend on the
one before.
"""

from dataclasses import replace

import numpy as np

from distill.decode.drafters import Drafter
from distill.decode.drafters.output import OutputMatrix, is_scored_here
from distill.decode.sampling import Guess, Sampler
from distill.families.shape import MASK_TOKEN
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, Slot
from distill.llamacpp.bindings import architectures
from distill.llamacpp.contexts.draft import DraftSlot
from distill.llamacpp.contexts.head import block_variant, has_valid_tables, open_head, set_up_blocks
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.contexts.passes import Kind, Passes, alone
from distill.llamacpp.contexts.states import LAST_OUTPUT, Outline, outline_of, unreadable_layers
from distill.methods.dflash.markov import Markov, is_linear
from distill.util.errors import DistillError, WrongTarget
from distill.util.tokens import shared_prefix

_ROWS = 8  # of the target's states in a pass, on a GPU
_STATES = Kind(tokens=False)


def target_mismatches(head: GGUFFile, target: Outline) -> list[str]:
    layers = head.setting("target_layers", [])
    width = head.setting("embedding_length")
    return unreadable_layers(layers, width, target, architectures.LAST_OUTPUT)


def drafters(head: Model, targets: list[Slot], threads: int) -> list[Drafter]:
    target = targets[0].context
    if problems := target_mismatches(head.file, outline_of(target.model.file)):
        raise WrongTarget(target.model.name, head.name, problems)
    variant = block_variant(head)
    if variant.is_lilicorr:
        raise DistillError(f"{head.name} is a LiliCorr draft. Run it in llama-server.")
    valid = 0 <= head.file.get(MASK_TOKEN, -1) < head.vocab_size
    if not (valid and 1 < _block_size(head) <= BATCH and has_valid_tables(head, target.model)):
        raise DistillError(f"{head.name} is not a valid DFlash draft. Convert it again.")
    depth = target.model.file.depth
    layers = [LAST_OUTPUT if n == depth else n for n in head.setting("target_layers")]
    markov = Markov(head.file, threads) if is_linear(head.file) else None
    output = OutputMatrix(head.file, threads) if markov and is_scored_here(head) else None
    slots = open_head(head, target, threads, layers, rows=_ROWS, only_best=False, scores=not output)
    causal = head.setting("attention.causal", False)
    set_up_blocks(slots[0].slot.context, causal=causal, selects=bool(variant.candidates))
    return [BlockDrafter(*own, layers, markov, output) for own in zip(slots, targets, strict=True)]


def _block_size(head: Model) -> int:
    return head.setting("block_size", 16)


class BlockDrafter(Drafter):
    """A block starts after the target's last token. Only its first guess costs a pass.

    Unless the block is causal, its guesses depend a little on its length.
    """

    in_blocks = True

    def __init__(
        self,
        head: DraftSlot,
        target: Slot,
        layers: list[int],
        markov: Markov | None,
        output: OutputMatrix | None,
    ) -> None:
        model = head.slot.model
        variant = block_variant(model)
        self._head = head
        self._slot = head.slot
        self._target = target
        self._layers = layers
        self._mask: int = model.file.get(MASK_TOKEN)
        self._candidates = variant.candidates
        self._markov = markov
        self._output = output  # With this, a block holds states and not logits.
        self._is_confident = "conf_proj.weight" in model.file.tensors
        # So many rows at the block's start give no guess.
        self._unread = int(not (variant.is_dspark and model.setting("sample_from_anchor", True)))
        self._length = self._longest = _block_size(model) - self._unread
        self._text: list[int] = []  # It holds the target's states for these, from `_first` on.
        self._first = 0
        self._block: np.ndarray | None = None  # a row for each place
        self._log_odds = np.empty(0)  # that the guess at each place is accepted

    def draft_at_most(self, length: int) -> None:
        self._length = min(length, self._longest)

    def align(self, context: list[int], settled: int) -> None:
        start = min(settled, len(self._text))
        self._keep(start + shared_prefix([self._text[start:], context[start : len(self._text)]]))

    def backlog(self, context: list[int]) -> int:
        return max(self._known(context) - len(self._text), 1) if self._block is None else 0

    def read(self, context: list[int]) -> Passes[None]:
        """It starts later if it is full, or if the states that it lacks are gone."""
        self._keep(known := self._known(context))
        first = min(self._target.states.first, known)
        if known - self._first >= self._slot.size:
            first = max(first, known - self._slot.size * 3 // 4)
        if first > len(self._text) or known - self._first >= self._slot.size:
            self._keep(0)
            self._text, self._first = context[:first], first
        for start in range(len(self._text), known, BATCH):
            states = self._target.states.at(self._layers, start, end := min(start + BATCH, known))
            yield from self._head.padded([0] * len(states), states, _STATES, wanted=False)
            self._text += context[start:end]

    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        logits, log_odds = yield from self._logits(context)
        guess = None if logits is None else sampler.guess(logits)
        return guess and replace(guess, log_odds=log_odds)

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._target.vocab_size), np.float32)
        for row in range(rows):
            self._block = None
            logits, _ = alone(self._logits(context[: len(context) - rows + row + 1]))
            if logits is not None:
                probs[row, : len(logits)] = sampler.probs(logits)
        return probs

    def _logits(self, context: list[int]) -> Passes[tuple[np.ndarray | None, float | None]]:
        """Gives them with the confidence head's log-odds, if it has one."""
        known = self._known(context)
        if self._block is None:
            yield from self.read(context)
            anchor = context[known] if context[known] < self._head.vocab_size else 0
            self._block = yield from self._guess_block(anchor)
        if (place := len(context) - 1 - known) >= len(self._block):
            return None, None
        if self._candidates:
            return self._selected(self._block, place, context[-1]), None
        logits, share = self._scored(self._block, place, context[-1])
        log_odds = float(self._log_odds[place]) + share if self._is_confident else None
        return logits[: self._target.vocab_size], log_odds

    def _guess_block(self, anchor: int) -> Passes[np.ndarray]:
        held = len(self._slot.tokens)
        rows = min(self._length + self._unread, self._slot.size - held)
        if rows <= self._unread:
            return np.empty(0)
        tokens = [anchor, *[self._mask] * (rows - 1)]
        outputs = 0 if self._candidates or self._output else rows
        output = yield from self._slot.read(tokens, outputs, kind=Kind(block=rows))
        self._slot.rewind(held)
        if self._output and self._markov:
            states = self._slot.context.taps.unscored(output.rows)[self._unread :].copy()
            self._log_odds = self._markov.log_odds(states)
            return states
        if self._is_confident:
            chances = self._head.own_states(output)[self._unread :, 0].clip(0.01, 0.99)
            self._log_odds = np.log(chances / (1 - chances))
        found = self._head.own_states(output) if self._candidates else output.logits.copy()
        return found[self._unread :]

    def _scored(self, block: np.ndarray, place: int, before: int) -> tuple[np.ndarray, float]:
        """Gives a place's logits after a token, and what that adds to the confidence."""
        if not self._markov:
            return block[place], 0.0
        if self._output:
            self._output.write(block[place], logits := np.empty(self._head.vocab_size, np.float32))
            return logits, self._markov.add(logits, before, None)
        chained = int(block[place - 1].argmax()) if place else before
        return (logits := block[place].copy()), self._markov.add(logits, before, chained)

    def _selected(self, lattice: np.ndarray, place: int, before: int) -> np.ndarray | None:
        """A row has its candidates, and then their scores after each of the row before's."""
        count = self._candidates
        earlier = lattice[place - 1, :count].astype(int).tolist() if place else [before]
        if before not in earlier:
            return None
        start = count * (1 + earlier.index(before))
        logits = np.full(self._head.vocab_size, -np.inf, np.float32)
        logits[lattice[place, :count].astype(int)] = lattice[place, start : start + count]
        return logits[: self._target.vocab_size]

    def _known(self, context: list[int]) -> int:
        return min(len(self._target.tokens), len(context) - 1)

    def _keep(self, length: int) -> None:
        if length < self._first:
            length = self._first = 0
        del self._text[length:]
        self._slot.rewind(len(self._text) - self._first)
        self._block = None
