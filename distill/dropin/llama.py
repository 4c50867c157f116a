"""This is `llama_cpp.Llama` with our decoder in place of its own."""

import inspect
import json
import os
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

from distill.decode.constraint import Constraint
from distill.decode.decoder import Token, decode
from distill.decode.drafters.lookup import History
from distill.decode.gbnf import gbnf_grammar
from distill.decode.grammars import Grammar, json_grammar
from distill.decode.proposers import Proposer, require_length
from distill.decode.speculation import Speculation
from distill.dropin.completion import Call, Served, complete
from distill.dropin.gguf_draft import GGUFDraft, StockDraft
from distill.dropin.loading import DraftModel, drafting_for, open_target, resolved, tuned
from distill.dropin.logprobs import Logprobs
from distill.dropin.prefixes import Prefixes
from distill.dropin.sampler import ChainSampler
from distill.dropin.schemas import forced_tool_schema, format_schema
from distill.formats.gguf_file import split_parts
from distill.llamacpp import Context
from distill.llamacpp.placement import require_cpu_moe
from distill.llamacpp.stock import (
    NO_SEEDS,
    LlamaDraftModel,
    LlamaGrammar,
    SharedLlama,
    StockLlama,
    exclusive,
)
from distill.methods.drafting import MTP, Drafting
from distill.util.errors import BadValue
from distill.util.tokens import shared_prefix

_GENERATE = inspect.signature(StockLlama.generate)
_COMPLETE = inspect.signature(StockLlama._create_completion)
_CHAT = inspect.signature(StockLlama.create_chat_completion)
_SCORED_ROWS = 64  # of a prompt's logits, held at once

# This sees a prompt, and passes its answer on.
Watch = Callable[[list[int], Iterator[Token]], Iterator[Token]]


class Llama(SharedLlama):
    """Extends `llama_cpp.Llama`, so that `draft_model` may be any of our drafts, or a Llama.

    Ours are a path, a run's folder, "lookup", "self", "mtp" and "auto", which becomes its choice.
    `draft_max` fixes the draft length, and 0 turns drafting off; by default it follows the measured
    speed. It can be changed between calls. `draft_gpu_layers` offloads the draft, by default wholly
    if any of the target is. `n_cpu_moe` keeps the experts of the first so many layers in RAM, or
    with -1 of all. `speculation` has the counts of the latest call.

    Calls from several threads take turns. A stream that another call cuts into raises ValueError.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        draft_model: DraftModel = None,
        draft_max: int | None = None,
        draft_gpu_layers: int | None = None,
        n_cpu_moe: int = 0,
        **options: Any,
    ) -> None:
        require_length(draft_max)
        require_cpu_moe(n_cpu_moe)
        self._n_cpu_moe = n_cpu_moe
        self.draft_max = draft_max
        self.speculation = Speculation()
        self._draft_gpu_layers = draft_gpu_layers
        self._seeded = options.get("seed") not in NO_SEEDS
        self._call: Call | None = None
        self._watch: Watch = lambda prompt, tokens: tokens
        self._served: Served | None = None
        self._history_of: Callable[[Hashable], History] | None = None
        self._prefixes = Prefixes(0)
        self._tool_grammar: Grammar | None = None
        self._drafted = draft_model is not None
        model = open_target(Path(model_path), options, drafted=self._drafted)
        options |= tuned(options, self._drafted)
        if model:
            where = options["n_threads_batch"], options.get("n_gpu_layers", 0), draft_gpu_layers
            draft_model = resolved(draft_model, Path(model_path), *where)
            model.mtp = draft_model == MTP
        self._vocabulary = model
        first = split_parts(Path(model_path))[0]
        first_name = os.fspath(model_path if first == Path(model_path) else first)
        super().__init__(first_name, **options)
        self.draft_model = draft_model  # type: ignore[assignment]
        self._drafting: Drafting | None = None
        self._loaded: DraftModel = None
        if isinstance(draft_model, GGUFDraft) and draft_max is None:
            self.draft_max = draft_model.draft_max
        self._ends = model.end_tokens if model else None
        if model:
            self._load_draft(self._lend(model))

    def generate(
        self, tokens: Sequence[int], *args: Any, **options: Any
    ) -> Generator[int, Sequence[int] | None, None]:
        steps = self._generate(tokens, *args, **options)
        sent = None
        turn = None
        while True:
            with self._lock:
                if turn not in (None, self._turn):
                    raise BadValue("this Llama was used since this stream's last token. Ask again.")
                try:
                    token = steps.send(sent)
                except StopIteration:
                    return
                turn = self._turn
            sent = yield token

    def _generate(
        self, tokens: Sequence[int], *args: Any, **options: Any
    ) -> Generator[int, Sequence[int] | None, None]:
        call = self._call or Call()
        self._call = None
        if not (target := self._lent):
            return (yield from super().generate(tokens, *args, **options))
        settings = _arguments(_GENERATE, self, tokens, *args, **options)
        context = [int(token) for token in settings.pop("tokens")]
        if not settings.pop("reset"):
            context = self._input_ids.tolist() + context
        stops = settings.pop("stopping_criteria")
        seeded = call.seeded or self._seeded
        self._take_turn()
        self.speculation = Speculation()
        sampler = self._sampler_for(target, settings, seeded, context if call.served else [])
        proposer = self._proposer(target, seeded, sampler.greedy)
        target.adopt(self._input_ids.tolist())
        # A picture was read as vectors, and is lost if its tokens are read again.
        evaluated = not (self._requires_eval or call.echo) and context == target.tokens[0]
        first = target.last_logits() if evaluated else None
        reread = self._keep_apart(target, context, call.served.scope) if call.served else 0
        sent: Sequence[int] | None = []
        while sent is not None:
            context += sent
            self._read(target, context, call, is_read=first is not None)
            left = call.max_tokens or target.size
            answer = decode(target, context, left, sampler, proposer, self.speculation, first)
            first = None
            self.speculation.reused_tokens -= reread
            self.speculation.prompt_tokens += reread
            for token in self._watch(context, answer):
                if call.logprobs:
                    call.logprobs.add(token.id, token.logits)
                if stops or self._logits_all:
                    self.scores[self.n_tokens - 1 if self._logits_all else 0] = token.logits
                if stops and stops(self._input_ids, self._scores[-1]):
                    return
                sent = yield token.id
                context = [*self._input_ids.tolist(), token.id] if sent else context
                if sent or self.n_tokens == target.size:
                    break
                self.input_ids[self.n_tokens] = token.id
                self.n_tokens += 1
            sent = sent or None

    def _keep_apart(self, target: Context, prompt: list[int], scope: Hashable) -> int:
        """Takes from both models what this prompt may not reuse. Says how much was read again."""
        reused = self._prefixes.prepare(target, prompt, scope)
        if self._drafting:
            self._drafting.forget(prompt[:reused])
            self._drafting.controller.history = self._history_of and self._history_of(scope)
        return len(target.tokens[0]) - reused

    @exclusive
    def set_seed(self, seed: int) -> None:
        if not self._call:  # a completion sets one too, given or not
            self._seeded = seed not in NO_SEEDS
        super().set_seed(seed)

    @exclusive
    def close(self) -> None:
        self._drafting = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "seed": self._seed if self._seeded else None,
            "draft_max": self.draft_max,
            "draft_gpu_layers": self._draft_gpu_layers,
            "n_cpu_moe": self._n_cpu_moe,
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

    def _in_turn(self, parts: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._lock:  # An abandoned stream must not keep it.
                part = next(parts, None)
            if part is None:
                return
            yield part

    def _parts(self, given: dict[str, Any]) -> Iterator[Any]:
        self._require_open()
        count = given["logprobs"]
        if self._ends is None or (count is not None and not self._lent):
            yield from super()._create_completion(**given)
            return
        call = Call(max(given["max_tokens"] or 0, 0), given["seed"] not in NO_SEEDS)
        call.served = self._served
        if count is not None:
            call.echo = given["echo"] and not given["stream"]
            offset = 0 if call.echo else len(given["prompt"])
            call.logprobs = Logprobs(
                count,
                lambda token: self.detokenize([token], special=token in call.shown),
                lambda token: self.detokenize([token], special=True),
                offset,
                chat=bool(call.served and call.served.is_chat),
            )
        self._call = call
        try:
            yield from complete(self, given, call, self._ends)
        finally:
            if self._call is call:  # It failed before `generate`.
                self._call = None

    def _read(self, target: Context, prompt: list[int], call: Call, *, is_read: bool) -> None:
        """Makes `prompt` the context. The decoder reads it, unless its logits are wanted."""
        if not 0 < len(prompt) <= target.size:
            raise BadValue(f"the prompt has {len(prompt)} tokens. Give 1 to {target.size}.")
        self.input_ids[: len(prompt)] = prompt
        self.n_tokens = len(prompt)
        self._requires_eval = True
        echoed = call.logprobs if call.echo else None
        if is_read or not (echoed or self._logits_all):
            return
        kept = 0 if echoed else shared_prefix([target.tokens[0], prompt[:-1]])
        target.rewind(kept)
        if echoed:
            echoed.add(prompt[0], None)
        while kept < len(prompt) - 1:
            part = prompt[kept : min(kept + _SCORED_ROWS, len(prompt) - 1)]
            for logits in target.feed(part, len(part)):
                if self._logits_all:
                    self.scores[kept] = logits
                kept += 1
                if echoed:
                    echoed.add(prompt[kept], logits)

    def _sampler_for(
        self, target: Context, settings: dict[str, Any], seeded: bool, said: list[int]
    ) -> ChainSampler:
        """The penalties count the end of what was `said` before."""
        processors = settings.pop("logits_processor")

        def process(logits: np.ndarray) -> np.ndarray:
            for processor in processors:
                logits = processor(self._input_ids, logits)
            return logits

        grammar = settings["grammar"]
        if schema := getattr(grammar, "json_schema", None):
            grammar = json_grammar(json.loads(schema))
        elif isinstance(grammar, LlamaGrammar):
            grammar = gbnf_grammar(grammar._grammar)
        constraint = grammar and Constraint(grammar, target.model)
        if constraint:  # Otherwise llama.cpp's sampler follows any grammar.
            settings["grammar"] = None
        chain = self._chain(**settings)
        chain.penalise(said[max(len(said) - self.last_n_tokens_size, 0) :])
        return ChainSampler(chain, settings, processors and process, seeded, constraint=constraint)

    def _load_draft(self, target: Context) -> None:
        """Loads the draft again whenever `draft_model` has been replaced."""
        if self.draft_model is not self._loaded:
            self._drafting = drafting_for(self, target, self.draft_model, self._draft_gpu_layers)
            self._loaded = self.draft_model

    def _proposer(self, target: Context, seeded: bool, greedy: bool) -> Proposer:
        self._load_draft(target)
        if self._drafting:
            timed = greedy or not seeded
            branches = self._drafted and not seeded
            return self._drafting.proposer(self.draft_max, branches=branches, timed=timed)
        if isinstance(self.draft_model, LlamaDraftModel) and self.draft_max != 0:
            return StockDraft(self.draft_model, target)
        return Proposer()


def _arguments(method: inspect.Signature, *args: Any, **options: Any) -> dict[str, Any]:
    bound = method.bind(*args, **options)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}
