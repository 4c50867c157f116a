"""Gives the engine's events in the form of the stock class's completions."""

import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

from distill.engine.events import Echo, End, Event, Text, Token
from distill.engine.logprobs import CompletionLogprobs
from distill.engine.scoring import Scored
from distill.llamacpp.stock import SharedLlama
from distill.util.errors import BadValue
from distill.util.tokens import shared_prefix

_UNFINISHED = "\ufffd".encode()  # transformers' tokenizers spell a part of a character so.
_BEFORE = 8  # A tokenizer sees so many tokens before those that it spells.


def complete(
    llama: SharedLlama, given: dict[str, Any], events: Callable[..., Iterator[Event]]
) -> Iterator[dict[str, Any]]:
    """`given` has the arguments of `create_completion`, and `events` runs a request."""
    assert llama._lent
    model = llama._lent.model
    # Some wrappers always pass an empty suffix.
    suffix = given["suffix"] if given["suffix"] or model.infill_tokens else None
    prompt = prompt_tokens(llama, given["prompt"], suffix)
    if (room := llama.n_ctx() - len(prompt)) <= 0:
        raise BadValue(f"Requested tokens ({len(prompt)}) exceed context window of {llama.n_ctx()}")
    head = {
        "id": f"cmpl-{uuid.uuid4()}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": llama.model_path if given["model"] is None else given["model"],
    }
    stream = given["stream"]
    is_scored = given["logprobs"] is not None
    echo = is_scored and given["echo"] and not stream
    logprobs = CompletionLogprobs(model, offset=0 if echo else len(given["prompt"]))

    def reply(text: str, scores: Sequence[Scored], reason: str | None = None) -> dict[str, Any]:
        shown = logprobs.of(scores) if is_scored and (scores or not stream) else None
        choice = {"text": text, "index": 0, "logprobs": shown, "finish_reason": reason}
        return head | {"choices": [choice]}

    _load_cached(llama, prompt)
    llama._seed = Random(llama._seed).randint(0, 2**32) if given["seed"] is None else given["seed"]
    written: list[int] = []
    pieces: list[str] = []
    scores: list[Scored] = []
    for event in events(
        prompt,
        given,
        max_tokens=min(max(given["max_tokens"] or 0, 0) or room, room),
        ends=model.end_tokens,
        spell=_speller(llama, prompt, is_start=not len(given["prompt"])),
        stops=(given["stop"],) if isinstance(given["stop"], str) else tuple(given["stop"] or ()),
        logprobs=given["logprobs"],
        echo=echo,
    ):
        match event:
            case Echo(scored=scored) if scored:
                scores.append(scored)
            case Token(id=token) if token not in model.end_tokens:
                written.append(token)
            case Text() if stream:
                yield reply(event.text, event.scores)
            case Text():
                pieces.append(event.text)
                scores += event.scores
            case End():
                end = event
    if llama.cache:
        llama.cache[prompt + written] = llama.save_state()
    if stream:
        yield reply("", (), end.reason)
        return
    echoed = given["prompt"] if given["echo"] else ""
    if not isinstance(echoed, str):
        echoed = llama.detokenize(prompt).decode(errors="ignore")
    count = len(written)
    usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
    usage["total_tokens"] = len(prompt) + count
    scores = [*scores, *end.scores][: None if echo else count]
    yield reply(echoed + "".join(pieces), scores, end.reason) | {"usage": usage}


def _load_cached(llama: SharedLlama, prompt: list[int]) -> None:
    with suppress(KeyError):
        if state := llama.cache and llama.cache[prompt]:
            now = shared_prefix([llama._input_ids.tolist(), prompt])
            if shared_prefix([state.input_ids.tolist(), prompt]) > now:
                llama.load_state(state)


def _speller(llama: SharedLlama, prompt: list[int], *, is_start: bool) -> Callable[[int], bytes]:
    """Someone else's tokenizer is asked for each token's text, after the few that came before."""
    assert llama._lent
    if llama._has_own_tokenizer and not is_start:
        return partial(llama._lent.model.piece, special=False)
    before = prompt[-_BEFORE:]
    unspelt = [
        llama.token_bos()
    ] * is_start  # After a BOS, SentencePiece's first space is left out.

    def spell(token: int) -> bytes:
        unspelt.append(token)
        text = llama.detokenize(unspelt, before)
        if text.endswith(_UNFINISHED) and len(unspelt) < _BEFORE:
            return b""
        before[:] = (before + unspelt)[-_BEFORE:]
        unspelt.clear()
        return text

    return spell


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
