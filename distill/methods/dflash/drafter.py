"""A DFlash draft guesses a block of masked tokens in one pass.

Its cache is filled from the target's states. DSpark and DFlash 2 also let each guess depend on the
one before.
"""

import numpy as np

from distill.decode.drafters import Drafter, guess_from
from distill.decode.drafters.output import OutputMatrix, is_scored_here
from distill.decode.sampling import Guess, Sampler
from distill.families.shape import MASK_TOKEN
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, Slot
from distill.llamacpp.bindings import architectures
from distill.llamacpp.contexts.head import block_variant, has_valid_tables, open_head, set_up_blocks
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.contexts.passes import Kind, Output, Passes, alone
from distill.llamacpp.contexts.states import LAST_OUTPUT, Outline, outline_of, unreadable_layers
from distill.methods.dflash.markov import Markov, is_linear
from distill.methods.dflash.reading import Reading
from distill.util.errors import DistillError, WrongTarget

_ROWS = 8  # at least, of the target's states in a pass, on a GPU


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
    rows = max(_ROWS, _block_size(head))
    slots = open_head(
        head,
        target,
        threads,
        layers,
        rows=rows,
        only_best=not variant.candidates,
        scores=not output,
    )
    causal = head.setting("attention.causal", False)
    set_up_blocks(slots[0].slot.context, causal=causal, selects=bool(variant.candidates))
    if head.gpu_layers and target.model.gpu_layers and target.layout.one_head:
        target.taps.hand_to(slots[0].slot.context.handle, layers)
    readings = [Reading(*own, layers) for own in zip(slots, targets, strict=True)]
    return [BlockDrafter(reading, markov, output) for reading in readings]


def _block_size(head: Model) -> int:
    return head.setting("block_size", 16)


class BlockDrafter(Drafter):
    """A block starts after the target's last token. Only its first guess costs a pass.

    Unless the block is causal, its guesses depend a little on its length.
    """

    in_blocks = True

    def __init__(
        self, reading: Reading, markov: Markov | None, output: OutputMatrix | None
    ) -> None:
        model = reading.head.slot.model
        variant = block_variant(model)
        self._reading = reading
        self._head = reading.head
        self._slot = reading.head.slot
        self._target = reading.target
        self._mask: int = model.file.get(MASK_TOKEN)
        self._candidates = variant.candidates
        self._markov = markov
        self._output = output  # With this, a block holds states and not logits.
        self._is_confident = "conf_proj.weight" in model.file.tensors
        # So many rows at the block's start give no guess.
        self._unread = int(not (variant.is_dspark and model.setting("sample_from_anchor", True)))
        self._length = self._longest = _block_size(model) - self._unread
        self._block: Output | None = None  # a row for each place
        self._log_odds = np.empty(0)  # that the guess at each place is accepted

    def draft_at_most(self, length: int) -> None:
        self._length = min(length, self._longest)

    def align(self, context: list[int], settled: int) -> None:
        self._reading.align(context, settled)
        self._block = None

    def backlog(self, context: list[int]) -> int:
        return 0 if self._block else max(self._reading.unread(self._known(context)), 1)

    def read(self, context: list[int]) -> Passes[None]:
        self._block = None
        return self._reading.read(context, self._known(context))

    def guess(self, context: list[int], sampler: Sampler) -> Passes[Guess | None]:
        output, log_odds = yield from self._place(context)
        guess = guess_from(output, self._target.vocab_size, sampler) if output else None
        return guess and Guess(guess.confidence, guess.draw, log_odds)

    def distributions(self, context: list[int], rows: int, sampler: Sampler) -> np.ndarray:
        probs = np.zeros((rows, self._target.vocab_size), np.float32)
        for row in range(rows):
            self._block = None
            output, _ = alone(self._place(context[: len(context) - rows + row + 1]))
            if output:
                logits = output.spread(probs.shape[1])[0]
                probs[row, : len(logits)] = sampler.probs(logits)
        return probs

    def _place(self, context: list[int]) -> Passes[tuple[Output | None, float | None]]:
        """Gives the next place's logits, and the confidence head's log-odds if it has one."""
        known = self._known(context)
        if not self._block:
            yield from self.read(context)
            anchor = context[known] if context[known] < self._head.vocab_size else 0
            self._block = yield from self._guess_block(anchor)
        if (place := len(context) - 1 - known) >= len(self._block.logits):
            return None, None
        if self._candidates:
            return self._selected(self._block.logits, place, context[-1]), None
        output, share = self._scored(self._block, place, context[-1])
        return output, float(self._log_odds[place]) + share if self._is_confident else None

    def _guess_block(self, anchor: int) -> Passes[Output]:
        """Its `logits` are states, where the draft selects or its logits are computed here."""
        held = len(self._slot.tokens)
        rows = min(self._length + self._unread, self._slot.size - held)
        if rows <= self._unread:
            return Output(np.empty(0), slice(0))
        tokens = [anchor, *[self._mask] * (rows - 1)]
        outputs = 0 if self._candidates or self._output else rows
        output = yield from self._slot.read(tokens, outputs, kind=Kind(block=rows))
        self._slot.rewind(held)
        if self._output and self._markov:
            output.logits = self._slot.context.taps.unscored(output.rows).copy()
            self._log_odds = self._markov.log_odds(output.logits[self._unread :])
        elif self._is_confident:
            chances = self._head.own_states(output)[self._unread :, 0].clip(0.01, 0.99)
            self._log_odds = np.log(chances / (1 - chances))
        if self._candidates:
            output.logits = self._head.own_states(output)
        elif outputs and output.candidates is None:
            output.logits = output.logits.copy()
        return output.part(slice(self._unread, None), output.rows)

    def _scored(self, block: Output, place: int, before: int) -> tuple[Output, float]:
        """Gives a place's logits after a token, and what that adds to the confidence."""
        row = block.part(slice(place, place + 1), block.rows)
        if not self._markov:
            return row, 0.0
        if self._output:
            logits = np.empty(self._head.vocab_size, np.float32)
            self._output.write(block.logits[place], logits)
            return Output(logits[None], row.rows), self._markov.add(logits, before, None)
        if not place or before == (chained := _favourite(block, place - 1)):
            return row, 0.0
        row.logits = row.logits.copy()
        tokens = None if row.candidates is None else row.candidates[0]
        return row, self._markov.add(row.logits[0], before, chained, tokens)

    def _selected(self, lattice: np.ndarray, place: int, before: int) -> Output | None:
        """A row has its candidates, and then their scores after each of the row before's."""
        count = self._candidates
        earlier = lattice[place - 1, :count].astype(int).tolist() if place else [before]
        if before not in earlier:
            return None
        row, start = lattice[None, place], count * (1 + earlier.index(before))
        return Output(row[:, start : start + count], slice(0), row[:, :count].astype(np.intc))

    def _known(self, context: list[int]) -> int:
        return min(len(self._target.tokens), len(context) - 1)


def _favourite(block: Output, place: int) -> int:
    best = int(block.logits[place].argmax())
    return best if block.candidates is None else int(block.candidates[place, best])
