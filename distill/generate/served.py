"""Writes a batch on a server, where each conversation makes one request for each turn."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

import numpy as np

from distill.formats.cache import ROW, Sample
from distill.generate.client import Refused
from distill.generate.conversation import Conversation, Script
from distill.generate.endpoint import Endpoint, Step
from distill.util.progress import note


def write_served_batch(
    endpoint: Endpoint,
    scripts: list[Script],
    length: int,
    ends: frozenset[int],
    rng: np.random.Generator,
    go_on: Callable[[int], bool],
) -> list[Sample]:
    """`go_on` is told how many tokens the teacher has written, and can end the batch early."""
    conversations = [Conversation(script, length, ROW) for script in scripts]
    seeds = dict(zip(conversations, rng.integers(1 << 30, size=len(scripts)).tolist(), strict=True))
    replies: SimpleQueue[tuple[Conversation, list[Step] | Exception]] = SimpleQueue()

    def ask(live: Conversation) -> None:
        prompt = live.rows["token"][: live.fed].tolist()
        most = min(live.turn.most, length - live.fed)
        try:
            steps = endpoint.complete(prompt, most, live.turn.temperature, seeds[live] + live.fed)
            replies.put((live, steps))
        except Exception as error:
            replies.put((live, error))

    waiting = conversations[::-1]
    refusals = []
    asked = 0
    written = 0
    while True:
        while waiting and asked < endpoint.requests_at_once and go_on(written):
            live = waiting.pop()
            live.feed(min(len(live.unfed), length - live.fed))
            if not live.finished:
                Thread(target=ask, args=(live,), daemon=True).start()  # Ctrl-C waits for none
                asked += 1
        if not asked:
            break
        (live, reply) = replies.get()
        asked = asked - 1
        if isinstance(reply, Refused):  # most likely too long for the server's context
            refusals.append(reply)
        elif isinstance(reply, Exception):
            raise reply
        else:
            written += _take_turn(live, reply, ends)
            waiting.append(live)
    if refusals and not written:
        raise refusals[0]
    if refusals:
        note(f"{len(refusals)} conversations were cut short, because {refusals[0]}")
    return [sample for c in conversations if len(sample := c.sample())]


def _take_turn(live: Conversation, steps: list[Step], ends: frozenset[int]) -> int:
    """A server knows nothing of the turn's stops, so what follows one is dropped."""
    for count, step in enumerate(steps, 1):
        live.write(step.token, step.top, step.logprob, ends)
        if not live.written or live.fed >= live.length:
            return count
        live.feed(1)
    live.end_turn()
    return len(steps)
