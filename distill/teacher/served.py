"""A wave on a server: each conversation goes at its own pace, a request for each turn."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from distill.cache import ROW, Sample
from distill.teacher.conversation import Conversation, Script
from distill.teacher.endpoint import Endpoint, Step


def write_served_wave(
    endpoint: Endpoint,
    scripts: list[Script],
    length: int,
    ends: frozenset[int],
    rng: np.random.Generator,
    go_on: Callable[[int], bool],
) -> list[Sample]:
    """`go_on` is told how many tokens the teacher has written, and can end the wave early."""
    conversations = [Conversation(script, length, ROW) for script in scripts]
    seeds = dict(zip(conversations, rng.integers(1 << 30, size=len(scripts)).tolist(), strict=True))
    waiting, written = conversations[::-1], 0
    asked: dict[Future[list[Step]], Conversation] = {}
    pool = ThreadPoolExecutor(endpoint.requests_at_once)
    try:
        while True:
            while waiting and len(asked) < endpoint.requests_at_once and go_on(written):
                live = waiting.pop()
                live.feed(min(len(live.unfed), length - live.fed))
                if not live.finished:
                    prompt, turn = live.rows["token"][: live.fed].tolist(), live.turn
                    most, seed = min(turn.most, length - live.fed), seeds[live] + live.fed
                    asked[pool.submit(endpoint.complete, prompt, most, turn.temperature, seed)] = (
                        live
                    )
            if not asked:
                return [sample for c in conversations if len(sample := c.sample())]
            for reply in wait(asked, return_when=FIRST_COMPLETED).done:
                waiting.append(live := asked.pop(reply))
                written += _take_turn(live, reply.result(), ends)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _take_turn(live: Conversation, steps: list[Step], ends: frozenset[int]) -> int:
    """A server knows nothing of the turn's stops, so what follows one is dropped."""
    for count, step in enumerate(steps, 1):
        live.write(step.token, step.top, step.logprob, ends)
        if not live.written or live.fed >= live.length:
            return count
        live.feed(1)
    live.end_turn()
    return len(steps)
