"""Fills the cache, batch by batch, until the allowance is spent."""

import time
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random

import numpy as np

from distill.data.prompts import Encoder, Prompt
from distill.data.split import DiskPrompts
from distill.formats.cache import USUAL_OPENING, Cache
from distill.formats.record import Json
from distill.formats.run import Generated
from distill.generate.capacity import CONVERSATION, TYPICALLY_WRITTEN
from distill.generate.conversation import Script
from distill.generate.endpoint import Server
from distill.generate.scripts import ANSWER, SelfPrompter
from distill.generate.writers import ScriptBatch, Writer, writer_for
from distill.llamacpp import Model, Placement
from distill.models.weights import Weights
from distill.templates.template import Template
from distill.util.budget import Allowance
from distill.util.errors import DistillError
from distill.util.progress import note, progress
from distill.util.units import show_count

_MOST_ANSWERS = 8  # to each of the user's prompts
_LONGEST = 4096
_FEWEST = 6

Prompts = DiskPrompts | list[Prompt]


def fill_cache(
    teacher: Weights,
    target: Model,
    prompts: Prompts,
    cache: Cache,
    allowance: Allowance,
    *,
    placement: Placement,
    seed: int,
    layers: Sequence[int] = (),
    server: Server | None = None,
    thinking: bool | None = None,
    documents: int = 0,
    skipped: int = 0,
) -> Generated:
    """The user's prompts come first. The cache's features are the inputs of `layers`.

    The teacher writes so many plain `documents` after each conversation. The first `skipped`
    scripts went into other caches.
    """
    writer = writer_for(
        teacher, target, placement, layers, server, repeatable=bool(allowance.tokens)
    )
    rate = writer.rate
    room = min(target.trained_context, _LONGEST) - ANSWER.most // 4
    source = _Scripts(Template(target, thinking), prompts, room)
    taken = cache.scripts
    scripts = islice(source.mixed(seed, documents), skipped + taken, None)
    began = time.monotonic()
    before = cache.written
    full: Json = {}

    def tokens_left() -> float:
        by_time = (allowance.seconds - allowance.elapsed) * rate
        return by_time if allowance.tokens is None else allowance.tokens - cache.written

    with progress("generate") as advance:

        def go_on(written: int) -> bool:
            total = cache.written + written
            used = allowance.used(total)
            advance(used, f"{show_count(total)} tokens")
            # However small the allowance, the first batch runs on until there are answers in it.
            return used < 1 or (not cache.shards and total < _FEWEST * TYPICALLY_WRITTEN // 2)

        while go_on(0) and (not cache.shards or tokens_left() > _FEWEST * TYPICALLY_WRITTEN / 4):
            wanted = max(round(tokens_left() / TYPICALLY_WRITTEN), _FEWEST)
            unanswered = len(prompts) - skipped - taken
            batch, length = _next_batch(scripts, wanted, writer, source.length, unanswered)
            length = min(length, teacher.shape.context)
            taken += len(batch)
            if not (batch := batch[: cache.room // length]):
                full = {"filled": True}
                break
            rng = np.random.default_rng([seed, skipped + len(cache.shards)])
            if samples := writer.write(ScriptBatch(batch, length, rng, cache.row), go_on):
                cache.append(samples, taken)
                allowance.saved()
                rate = (cache.written - before) / (time.monotonic() - began)
            elif go_on(0):
                raise DistillError(
                    f"the teacher's context of {length} tokens leaves no room for an answer. "
                    "Use a teacher with a longer one."
                )
        advance(1, f"{show_count(cache.written)} tokens, {rate:.0f} a second on {writer.name}")
    writer.close()
    if unusable := str(source.first_pass.skipped):
        note(f"In --data:{unusable}")
    return Generated(engine=writer.name, tokens=cache.written, tokens_per_second=rate, **full)


def _next_batch(
    scripts: Iterator[Script], wanted: int, writer: Writer, usual: int, unanswered: int
) -> tuple[list[Script], int]:
    batch: list[Script] = []
    length = usual
    while len(batch) < min(wanted, writer.capacity(length)):
        batch.append(next(scripts))
        prompt = batch[-1][0]
        assert isinstance(prompt, list)
        length = max(length, len(prompt) + ANSWER.most)
        # Beside the teacher's own scripts, long prompts would be read a token a step, and the
        # allowance could be spent before their answers began.
        if len(batch) == unanswered and length > usual:
            break
    return batch, length


class _Scripts:
    """These never end. The user's prompts are tokenised only as their turn comes."""

    def __init__(self, template: Template, prompts: Prompts, room: int) -> None:
        self._template = template
        self._prompts = prompts
        self._room = room
        # A long system prompt, such as a thinking model's, must not crowd out the text.
        opening = len(template.encode_start(template.around_user_turn()[0]))
        self.length = CONVERSATION + max(opening - USUAL_OPENING, 0)
        self.first_pass = Encoder(template, room)
        encode = Encoder(template, room)
        if len(prompts) and not any(map(encode, prompts)):
            raise encode.refusal or DistillError(
                f"no prompt of --data fits in the teacher's {max(room, 0)} tokens. Shorten them."
            )

    def mixed(self, seed: int, documents: int) -> Iterator[Script]:
        rng = Random(seed)
        prompter = SelfPrompter(self._template)
        for script in self._conversations(prompter, rng):
            yield script
            yield from (prompter.document(rng) for _ in range(documents))

    def _conversations(self, prompter: SelfPrompter, rng: Random) -> Iterator[Script]:
        for answers in range(_MOST_ANSWERS):
            order = array("I", rng.sample(range(len(self._prompts)), len(self._prompts)))
            encode = Encoder(self._template, self._room) if answers else self.first_pass
            for start in range(0, len(order), 256):
                encoded = [encode(self._prompts[number]) for number in order[start : start + 256]]
                # Prompts of like length share a batch, so that they are read many tokens a step.
                fitting = sorted(filter(None, encoded), key=len)
                for tokens in fitting:
                    yield [tokens, ANSWER]
                if answers:  # a few prompts, answered over and over, would be learnt by heart
                    yield from (prompter.script(rng) for _ in fitting)
        while True:
            yield prompter.script(rng)
