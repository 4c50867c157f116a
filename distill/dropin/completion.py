"""Completes a prompt as the stock class does, but is right about characters of several tokens."""

import time
import uuid
import warnings
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from random import Random
from typing import Any

import numpy as np

from distill.dropin.answer import Answer
from distill.dropin.logprobs import Logprobs
from distill.llamacpp.stock import SharedLlama
from distill.util.errors import BadValue
from distill.util.tokens import shared_prefix

_SAMPLING = (
    *("top_k", "top_p", "min_p", "typical_p", "tfs_z", "grammar", "stopping_criteria"),
    *("mirostat_mode", "mirostat_tau", "mirostat_eta"),
    *("frequency_penalty", "presence_penalty", "repeat_penalty"),
)


@dataclass(frozen=True)
class Served:
    """Holds what a request to the server adds to a completion."""

    scope: Hashable  # whose caches it may use
    shown: frozenset[int]  # These special tokens are spelt out in the text.
    is_chat: bool


@dataclass
class Call:
    """Holds what a completion knows and `generate` has no arguments for."""

    max_tokens: int | None = None
    seeded: bool = False
    logprobs: Logprobs | None = None
    echo: bool = False
    served: Served | None = None

    @property
    def shown(self) -> frozenset[int]:
        return self.served.shown if self.served else frozenset()


def complete(
    llama: SharedLlama, given: dict[str, Any], call: Call, ends: frozenset[int]
) -> Iterator[dict[str, Any]]:
    """`given` has the arguments of `create_completion`, and `ends` are the end tokens."""
    suffix = given["suffix"]
    if not suffix and not (llama._vocabulary and llama._vocabulary.infill_tokens):
        suffix = None  # Some wrappers always pass an empty one.
    prompt = prompt_tokens(llama, given["prompt"], suffix)
    if (room := llama.n_ctx() - len(prompt)) <= 0:
        raise BadValue(f"Requested tokens ({len(prompt)}) exceed context window of {llama.n_ctx()}")
    most = min(call.max_tokens or room, room)
    head = {
        "id": f"cmpl-{uuid.uuid4()}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": llama.model_path if given["model"] is None else given["model"],
    }

    def reply(text: str, tokens: int, reason: str | None = None) -> dict[str, Any]:
        logprobs = None
        if scores := call.logprobs:
            if reason and (call.echo or call.served):  # The end token has its entry too.
                tokens = len(scores.waiting)
            logprobs = scores.take(tokens) if tokens or not given["stream"] else None
        choice = {"text": text, "index": 0, "logprobs": logprobs, "finish_reason": reason}
        return head | {"choices": [choice]}

    stops = [given["stop"]] if isinstance(given["stop"], str) else list(given["stop"] or ())
    # After a BOS, the space that opens a SentencePiece text is left out.
    lead = [] if len(given["prompt"]) else [llama.token_bos()]

    def spell(tokens: list[int]) -> bytes:
        runs = (
            groupby(lead + tokens, call.shown.__contains__)
            if call.shown
            else [(False, lead + tokens)]
        )
        return b"".join(llama.detokenize(list(run), prompt, shown) for shown, run in runs)

    answer = Answer(spell, stops)
    reason = "length"
    for token in _tokens(llama, prompt, given):
        if token not in ends:
            answer.add(token)
        if token in ends or answer.stopped:
            reason = "stop"
        if reason == "stop" or len(answer.tokens) >= most:
            break
        if given["stream"]:
            yield from (reply(*piece) for piece in answer.ready())
    if (criteria := given["stopping_criteria"]) and criteria(llama._input_ids, llama._scores[-1]):
        reason = "stop"
    if llama.cache:
        llama.cache[prompt + answer.tokens] = llama.save_state()
    if given["stream"]:
        yield from (reply(*piece) for piece in answer.rest())
        yield reply("", 0, reason)
        return
    echoed = given["prompt"] if given["echo"] else ""
    if not isinstance(echoed, str):
        echoed = llama.detokenize(prompt).decode(errors="ignore")
    count = len(answer.tokens)
    total = len(prompt) + count
    usage = {"prompt_tokens": len(prompt), "completion_tokens": count, "total_tokens": total}
    yield reply(echoed + answer.text, count, reason) | {"usage": usage}


def _tokens(llama: SharedLlama, prompt: list[int], given: dict[str, Any]) -> Iterator[int]:
    with suppress(KeyError):
        if state := llama.cache and llama.cache[prompt]:
            now = shared_prefix([llama._input_ids.tolist(), prompt])
            if shared_prefix([state.input_ids.tolist(), prompt]) > now:
                llama.load_state(state)
    seed = given["seed"]
    llama.set_seed(Random(llama._seed).randint(0, 2**32) if seed is None else seed)
    biases = {int(token): float(bias) for token, bias in (given["logit_bias"] or {}).items()}

    def biased(_: np.ndarray, logits: np.ndarray) -> np.ndarray:
        logits = logits.copy()
        logits[list(biases)] += np.array(list(biases.values()), logits.dtype)
        return logits

    processors: Any = [*(given["logits_processor"] or ()), *[biased] * bool(biases)] or None
    settings = {name: given[name] for name in _SAMPLING}
    return llama.generate(
        prompt, temp=given["temperature"], logits_processor=processors, **settings
    )


def prompt_tokens(llama: SharedLlama, prompt: str | list[int], suffix: str | None) -> list[int]:
    """Follows the stock class, which however marks the parts of an infill with token 0."""
    model = llama._model
    is_text = isinstance(prompt, str)
    tokens = (
        llama.tokenize(prompt.encode(), False, suffix is None)
        if isinstance(prompt, str)
        else prompt
    )
    if suffix is not None:
        after = _without_leading_space(llama, suffix)
        if not (marks := llama._vocabulary and llama._vocabulary.infill_tokens):
            raise BadValue("this model has no infill tokens for a suffix. Leave the suffix out.")
        parts = [marks[0], *tokens], [marks[1], *after]
        first, second = reversed(parts) if llama.spm_infill else parts
        tokens = [*first, *second, marks[2]]
    if is_text or suffix is not None:
        bos = model.token_cls() if model.token_cls() != -1 else llama.token_bos()
        eos = model.token_sep() if model.token_sep() != -1 else llama.token_eos()
        opens = model.add_bos_token() and bos != -1
        closes = model.add_eos_token() or model.token_sep() != -1
        tokens = [bos] * opens + tokens + [eos] * closes
    if list(tokens[:2]) == [llama.token_bos()] * 2:
        bos_text = model.token_get_text(llama.token_bos())
        warning = f'Detected duplicate leading "{bos_text}" in prompt. Remove one.'
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return list(tokens)


def _without_leading_space(llama: SharedLlama, text: str) -> list[int]:
    """SentencePiece puts a space before a text, so the text goes after an anchor."""
    if llama.metadata.get("tokenizer.ggml.model") != "llama":
        return llama.tokenize(text.encode(), False)
    return llama.tokenize(f"☺{text}".encode(), False)[len(llama.tokenize("☺".encode(), False)) :]
