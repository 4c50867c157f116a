"""Writes on llama.cpp, as a client of the engine. Each conversation is one request."""

from collections.abc import Sequence as Layers
from functools import cached_property, partial

import numpy as np

from distill.decode.sampling import Draw, Sampler
from distill.engine.drafting import Drafting
from distill.engine.engine import Engine
from distill.engine.events import End
from distill.engine.request import Request
from distill.engine.scoring import scored
from distill.engine.sequence import Sequence
from distill.families.shape import Shape
from distill.formats.samples import TOP_K
from distill.generate import capacity
from distill.generate.conversation import Conversation
from distill.generate.writer import ConversationWriter
from distill.llamacpp import Layout, Model, Slot, open_plain
from distill.llamacpp.contexts import Context, slots_of
from distill.llamacpp.devices.fitting import SPARE
from distill.llamacpp.devices.gpus import gpus
from distill.util.machine import free_memory

# Up to so many given tokens are fed a step at a time. More are worth a pass of their own.
_FEW = 8
_FEW_ON_GPU = 32


class _Follower(Sampler):
    """Chooses the script's own tokens, and draws the teacher's."""

    def __init__(self, conversation: Conversation) -> None:
        super().__init__(0, 0)
        self.best_tokens = 0
        self.conversation = conversation
        self.sequence: Sequence

    def choose(self, logits: np.ndarray, draw: Draw | None) -> int:
        conversation, position = self.conversation, self.sequence.length
        if position == len(conversation.tokens):
            _, _, top, logprob = scored(0, logits, TOP_K)
            conversation.take([conversation.draw(top, logprob)], [top], [logprob])
        return conversation.tokens[min(position, len(conversation.tokens) - 1)]


class EngineWriter(ConversationWriter):
    """Its conversations share so many `cells`. A head's features are the inputs of `layers`."""

    name = "llama.cpp"
    steps_alone = 16

    def __init__(
        self,
        target: Model,
        threads: int,
        at_once: int,
        cells: int,
        context: int,
        layers: Layers[int] = (),
    ) -> None:
        super().__init__(target)
        self.at_once = at_once
        self.context = min(context, cells, target.trained_context)
        self.depends_on_batch = not target.gpu_layers and not _is_invariant(target, threads)
        self._layout = Layout(
            at_once, cells - self.context, kept_states=0, only_grows=True, shows_layers=bool(layers)
        )
        self._threads = threads
        self._layers = layers
        self._few = _FEW_ON_GPU if target.gpu_layers else _FEW
        self._followers: list[_Follower] = []
        self._states: list[tuple[Conversation, int, np.ndarray]] = []  # of this step
        self._held: dict[Slot, Conversation] = {}  # Each slot last had this text.

    @cached_property
    def _engine(self) -> Engine:
        context = Context(self.teacher, self.context, self._threads, self._layout)
        context.taps.watch(self._layers)
        # Nothing is drafted: a batch this large is bound by arithmetic, so no row is free.
        return Engine(slots_of(context), Drafting())

    def _start(self, conversation: Conversation) -> None:
        follower = _Follower(conversation)
        keeps = conversation.script.keeps_features
        # The last token goes in a step, since only a pass of steps gives the state that ends it.
        prompt = conversation.tokens[:-1] or conversation.tokens[:]
        request = Request(
            prompt,
            follower,
            self.context + 1,
            scope=conversation if self.teacher.is_recurrent else None,  # A state can't be cut.
            watch=partial(self._watch, conversation) if keeps else None,
        )
        follower.sequence = self._engine.submit(request)
        follower.sequence.extend(conversation.tokens[len(prompt) :])
        self._followers.append(follower)

    def _advance(self) -> None:
        engine = self._engine
        for _, event in engine.step():
            if isinstance(event, End) and event.error:
                raise event.error
        self._keep_features()
        for follower in self._followers:
            conversation, sequence = follower.conversation, follower.sequence
            if sequence.slot:
                self._held[sequence.slot] = conversation
            if conversation.finished:
                engine.cancel(sequence)
            elif len(conversation.tokens) - sequence.length > self._few:
                sequence.extend(conversation.tokens[sequence.length :])
        self._followers = [own for own in self._followers if not own.conversation.finished]

    def _clear(self) -> None:
        vars(self).pop("_engine", None)
        self._followers, self._held = [], {}

    def _watch(self, conversation: Conversation, position: int, rows: slice) -> None:
        taps = self._engine.context.taps
        states = np.hstack([taps.rows(layer, rows) for layer in self._layers])
        self._states.append((conversation, position, states))

    def _keep_features(self) -> None:
        if not self._states:
            return
        import torch  # Text without features is written without it.

        from distill.generate.reading import as_features

        features = as_features(torch.from_numpy(np.vstack([own for *_, own in self._states])))
        for conversation, position, states in self._states:
            if position > conversation.featured:  # It shares its first cells with another.
                start = conversation.tokens[:position]
                for other in self._held.values():
                    if other.featured >= position and other.tokens[:position] == start:
                        conversation.keep(0, other.features[:position])
                        break
            conversation.keep(position, features[: len(states)])
            features = features[len(states) :]
        self._states = []


def engine_writer(
    target: Model,
    shape: Shape,
    threads: int,
    tokens: int | None,
    layers: Layers[int] = (),
    workers: int = 1,
) -> EngineWriter:
    """It takes no more memory than so many `tokens` need. So many `workers` share the RAM."""
    on_gpu = bool(target.gpu_layers)
    room = free_memory() // workers
    if on_gpu:  # Each holds the cache of its own layers.
        room = len(cards := gpus()) * min(max(card.free - SPARE, 0) for card in cards)
    batch = capacity.batch(shape, room, on_gpu, tokens, capacity.MOST_ON_LLAMA_CPP)
    return EngineWriter(
        target, threads, *batch, min(target.trained_context, capacity.LONGEST), layers
    )


def _is_invariant(target: Model, threads: int) -> bool:
    """Our kernel gives a token the same logits in any batch, unless it lacks some operation."""
    if not target.store or target.is_recurrent or target.offload.quantises_cache:
        return False
    tokens = [n % target.vocab_size for n in range(100, 100 + min(target.trained_context, 12))]
    slot = open_plain(target, len(tokens), threads)
    together = slot.feed(tokens, len(tokens))[-1].copy()
    slot.rewind(len(tokens) - 1)
    return np.array_equal(together, slot.feed(tokens[-1:])[0])
