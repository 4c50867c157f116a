"""This is `llama_cpp.Llama` with our engine in place of its own loop."""

import inspect
import json
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

from distill.decode.chain_sampler import ChainSampler
from distill.decode.grammars import Grammar, json_grammar
from distill.decode.proposers import require_length
from distill.decode.speculation import Speculation
from distill.dropin.completion import complete
from distill.dropin.gguf_draft import GGUFDraft
from distill.dropin.loading import (
    DraftModel,
    drafting_for,
    layout_for,
    open_target,
    resolved,
    tuned,
)
from distill.dropin.schemas import forced_tool_schema, format_schema
from distill.engine.drafts import MTP
from distill.engine.engine import Engine
from distill.engine.events import Echo, Event, Token
from distill.engine.request import Request
from distill.formats.gguf_file import split_parts
from distill.llamacpp import Slot
from distill.llamacpp.chain import Sampling
from distill.llamacpp.contexts.slot import ROWS_OF_LOGITS
from distill.llamacpp.devices.gpus import has_gpu
from distill.llamacpp.devices.placement import moe_cache_bytes, require_cpu_moe
from distill.llamacpp.stock import NO_SEEDS, LlamaGrammar, SharedLlama, StockLlama, exclusive
from distill.templates.sandbox import LateTemplate
from distill.util.errors import BadValue
from distill.util.tokens import shared_prefix

_GENERATE = inspect.signature(StockLlama.generate)
_COMPLETE = inspect.signature(StockLlama._create_completion)
_CHAT = inspect.signature(StockLlama.create_chat_completion)
_SAMPLING = (
    *("top_k", "top_p", "min_p", "typical_p", "mirostat_tau", "mirostat_eta"),
    *("frequency_penalty", "presence_penalty", "repeat_penalty"),
)


class Llama(SharedLlama):
    """Extends `llama_cpp.Llama`, so that `draft_model` may be any of our drafts, or a Llama.

    Ours are a path, a run's folder, "lookup", "self", "mtp" and "auto", which becomes its choice.
    `draft_max` fixes the draft length, and 0 turns drafting off; by default it follows the measured
    speed. It can be changed between calls. `draft_gpu_layers` offloads the draft, by default wholly
    if any of the target is. `n_cpu_moe` keeps the experts of the first so many layers in RAM, or
    with -1 of all, and `moe_cache` is VRAM for those that were used last. `speculation` has the
    counts of the latest call.

    Calls from several threads take turns. A stream that another call cuts into raises ValueError.
    """

    _sandboxed = LateTemplate

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        draft_model: DraftModel = None,
        draft_max: int | None = None,
        draft_gpu_layers: int | None = None,
        n_cpu_moe: int = 0,
        moe_cache: str | int | None = None,
        **options: Any,
    ) -> None:
        require_length(draft_max)
        require_cpu_moe(n_cpu_moe)
        self._moe_cache = moe_cache_bytes(moe_cache, has_gpu() and options.get("n_gpu_layers", 0))
        self._n_cpu_moe = n_cpu_moe or -bool(self._moe_cache)
        self.draft_max = draft_max
        self.speculation = Speculation()
        self._draft_gpu_layers = draft_gpu_layers
        self._seeded = options.get("seed") not in NO_SEEDS
        self._tool_grammar: Grammar | None = None
        drafted = draft_model is not None
        model = open_target(Path(model_path), options, drafted=drafted)
        options |= tuned(options, drafted)
        if model:
            where = options["n_threads_batch"], options.get("n_gpu_layers", 0), draft_gpu_layers
            draft_model = resolved(draft_model, Path(model_path), *where)
            model.mtp = draft_model == MTP
        self._vocabulary = model
        self._layout = layout_for(options, drafted)
        first = split_parts(Path(model_path))[0]
        first_name = os.fspath(model_path if first == Path(model_path) else first)
        super().__init__(first_name, **options)
        self.draft_model = draft_model  # type: ignore[assignment]
        self._engine: Engine | None = None
        self._loaded: DraftModel = None
        if isinstance(draft_model, GGUFDraft) and draft_max is None:
            self.draft_max = draft_model.draft_max
        if model:
            self._engine_for(self._lend(model))

    def generate(
        self, tokens: Sequence[int], *args: Any, **options: Any
    ) -> Generator[int, Sequence[int] | None, None]:
        return self._in_turn(self._generate(tokens, *args, **options))

    @exclusive
    def set_seed(self, seed: int) -> None:
        self._seeded = seed not in NO_SEEDS
        super().set_seed(seed)

    @exclusive
    def close(self) -> None:
        self._engine = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "seed": self._seed if self._seeded else None,
            "draft_max": self.draft_max,
            "draft_gpu_layers": self._draft_gpu_layers,
            "n_cpu_moe": self._n_cpu_moe,
            "moe_cache": self._moe_cache,
        }

    @property
    def _scores(self) -> np.ndarray:
        return super()._scores if self._logits_all else self.scores[:1]

    @exclusive
    @wraps(StockLlama.create_chat_completion)
    def create_chat_completion(self, *args: Any, **options: Any) -> Any:
        given = _arguments(_CHAT, self, *args, **options)
        given |= given.pop("kwargs", {})
        if self._lent and (schema := format_schema(given["response_format"])) is not None:
            given |= {"response_format": None, "grammar": json_grammar(schema)}
        if self._lent and self._has_plain_handler and (schema := forced_tool_schema(given)):
            self._tool_grammar = json_grammar(schema)
        try:
            return super().create_chat_completion(**given)
        finally:
            self._tool_grammar = None

    def _create_completion(self, *args: Any, **options: Any) -> Iterator[Any]:
        given = _arguments(_COMPLETE, self, *args, **options)
        given["grammar"] = self._tool_grammar or given["grammar"]
        return self._in_turn(self._parts(given))

    def _in_turn(self, steps: Generator[Any, Any, None]) -> Generator[Any, Any, None]:
        sent = turn = None
        while True:
            with self._lock:  # An abandoned stream must not keep it.
                if turn not in (None, self._turn):
                    raise BadValue("this Llama was used since this stream's last token. Ask again.")
                try:
                    step = steps.send(sent)
                except StopIteration:
                    return
                turn = self._turn
            sent = yield step

    def _parts(self, given: dict[str, Any]) -> Generator[Any, None, None]:
        self._require_open()
        if self._lent:
            yield from complete(self, given, self._events)
        else:
            yield from super()._create_completion(**given)

    def _generate(
        self, tokens: Sequence[int], *args: Any, **options: Any
    ) -> Generator[int, Sequence[int] | None, None]:
        if not self._lent:
            return (yield from super().generate(tokens, *args, **options))
        given = _arguments(_GENERATE, self, tokens, *args, **options)
        given["temperature"] = given["temp"]
        prompt = [*([] if given["reset"] else self._input_ids.tolist()), *map(int, tokens)]
        while True:
            for event in self._events(prompt, given, max_tokens=self._lent.size):
                if isinstance(event, Token) and (sent := (yield event.id)):
                    prompt = [*self._input_ids.tolist(), event.id, *sent]
                    break
            else:
                return

    def _events(self, prompt: list[int], given: dict[str, Any], **fields: Any) -> Iterator[Event]:
        """Runs one request, and keeps the stock class's record of tokens and scores up to date.

        `given` has the stock class's arguments.
        """
        assert self._lent
        slot = self._lent
        self._take_turn()
        engine = self._engine_for(slot)
        slot.adopt(self._input_ids.tolist())
        # A picture was read as vectors, and is lost if its tokens are read again.
        is_read = not (self._requires_eval or fields.get("echo")) and prompt == slot.tokens
        is_seeded = self._seeded or given.get("seed") not in NO_SEEDS

        def process(logits: np.ndarray) -> np.ndarray:
            self._record(sequence.tokens, sequence.length)
            for processor in given["logits_processor"]:
                logits = processor(self._input_ids, logits)
            return logits

        request = Request(
            prompt,
            self._sampler_for(slot, given, is_seeded, given["logits_processor"] and process),
            draft_max=self.draft_max,
            is_seeded=is_seeded,
            logits=slot.context.last_logits().copy() if is_read else None,
            shows_logits=bool(given["stopping_criteria"]) or self._logits_all,
            **fields,
        )
        sequence = engine.submit(request)
        self.speculation = sequence.counts
        self.input_ids[: len(prompt)] = prompt
        self.n_tokens = len(prompt)
        self._requires_eval = True
        if self._logits_all and not (is_read or request.echo):
            self._score_prompt(slot, prompt)
        stops = given["stopping_criteria"]
        echoed = 0
        for event in engine.events_of(sequence):
            if isinstance(event, Echo) and event.logits is not None and self._logits_all:
                self.scores[echoed] = event.logits
                echoed += 1
            if isinstance(event, Token):
                self._record(sequence.tokens, sequence.length - 1)
                if stops or self._logits_all:
                    self.scores[self.n_tokens - 1 if self._logits_all else 0] = event.logits
                if stops and stops(self._input_ids, self._scores[-1]):
                    sequence.refuse()
                    continue
            yield event

    def _record(self, tokens: list[int], length: int) -> None:
        """As in the stock class, `input_ids` has only the tokens that the model has read."""
        self.input_ids[self.n_tokens : length] = tokens[self.n_tokens : length]
        self.n_tokens = length

    def _score_prompt(self, slot: Slot, prompt: list[int]) -> None:
        """Fills in `scores` for what the cache lacks, but for the last token."""
        slot.go_back(shared_prefix([slot.tokens, prompt[:-1]]))
        for start in range(len(slot.tokens), len(prompt) - 1, ROWS_OF_LOGITS):
            part = prompt[start : min(start + ROWS_OF_LOGITS, len(prompt) - 1)]
            self.scores[start : start + len(part)] = slot.feed(part, len(part))

    def _sampler_for(
        self,
        slot: Slot,
        given: dict[str, Any],
        is_seeded: bool,
        process: Callable[[np.ndarray], np.ndarray] | None,
    ) -> ChainSampler:
        sampling = Sampling(
            given["temperature"],
            repeat_last_n=self.last_n_tokens_size,
            mirostat=given["mirostat_mode"],
            seed=self._seed,
            biases={int(t): float(bias) for t, bias in (given.get("logit_bias") or {}).items()},
            **{name: given[name] for name in _SAMPLING},
        )
        grammar = given["grammar"]
        if isinstance(grammar, LlamaGrammar):
            schema = getattr(grammar, "json_schema", None)
            grammar = json_grammar(json.loads(schema)) if schema else grammar._grammar
        return ChainSampler(slot.model, sampling, grammar, repeatable=is_seeded, process=process)

    def _engine_for(self, slot: Slot) -> Engine:
        """Loads the draft again whenever `draft_model` has been replaced. Drops any open stream."""
        if not self._engine or self.draft_model is not self._loaded:
            drafting = drafting_for(self, slot, self.draft_model, self._draft_gpu_layers)
            self._loaded = self.draft_model
        else:
            drafting = self._engine.drafting
        self._engine = Engine([slot], drafting)
        return self._engine


def _arguments(method: inspect.Signature, *args: Any, **options: Any) -> dict[str, Any]:
    bound = method.bind(*args, **options)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}
