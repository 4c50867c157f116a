"""The decoding loop proposes a tree, verifies it in one batch, and walks down it."""

from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import numpy as np

from distill.decode.proposers import Proposer
from distill.decode.sampling import Sampler
from distill.decode.speculation import Speculation, count_step, count_token
from distill.decode.tree import Node, as_batch
from distill.llamacpp import Context
from distill.util.tokens import shared_prefix


class Token(NamedTuple):
    id: int
    logits: np.ndarray  # that it was chosen from; valid until the next token


def decode(
    target: Context,
    prompt: list[int],
    wanted: int,
    sampler: Sampler,
    proposer: Proposer,
    counts: Speculation,
    logits: np.ndarray | None = None,
) -> Iterator[Token]:
    """Each token is chosen only when it is asked for, so the caller can stop anywhere.

    It drafts toward `wanted` tokens, and goes on plainly from there until the context is full.
    Whatever part of the prompt `target` already holds is not read again. If it holds all of
    it, `logits` may be those that followed.
    """
    began = perf_counter()
    context = list(prompt)
    end = min(len(prompt) + wanted, target.size + 1)
    reused = len(prompt)
    if logits is None:
        held = shared_prefix([target.tokens[0], prompt[:-1]])
        reused = target.resume_point(held)
        target.rewind(held)
        logits = target.feed(prompt[held:])
    node = Node(prompt[-1])
    nodes: list[Node] = []
    row = 0
    verifying = 0.0
    step_began = 0.0  # by `counts`, whose clock stands still while the caller has a token
    proposer.begin(context, end - len(context), sampler)
    while True:
        child = node.reveal(sampler.choose(logits[row], node.draw))
        if len(context) == len(prompt):
            counts.reused_tokens += reused
            counts.prompt_tokens += len(prompt) - reused
            counts.prompt_seconds += perf_counter() - began
        else:
            count_token(counts, child, perf_counter() - began)
        context.append(child.token)
        yield Token(child.token, logits[row])
        if len(context) > target.size:
            return
        began = perf_counter()
        if child.row is not None:
            node = child
            row = child.row
            target.follow(row)
        else:
            if nodes:  # Taking back what was rejected is part of what that batch cost.
                target.settle()
                proposer.verified(nodes, verifying + perf_counter() - began)
                proposer.stepped(node.depth + 1, counts.seconds - step_began)
            step_began = counts.seconds
            nodes = proposer.propose(context, max(end - len(context), 1), target.room - 1, sampler)
            started = perf_counter()
            logits = target.feed_tree(*as_batch(nodes, min(proposer.width, target.room)))
            verifying = perf_counter() - started
            node = nodes[0]
            row = 0
            count_step(counts, nodes)
