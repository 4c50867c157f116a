"""Answers completion and chat requests, in OpenAI's replies or in the chunks of its streams."""

import time
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from distill.decode.grammars import json_grammar
from distill.dropin.completion import Served, prompt_tokens
from distill.dropin.llama import Llama
from distill.llamacpp.stock import LlamaGrammar
from distill.server.chat.turn import Delta, Deltas, Turn, Turns
from distill.server.recorder import Recorder
from distill.server.requests import Chat, Completion, Request
from distill.templates.template import Template
from distill.util.errors import BadValue

Part = dict[str, Any]  # a whole reply, or a chunk of a streamed one


class ContextFull(BadValue):
    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"request ({tokens} tokens) exceeds the available context size ({context} tokens), try "
            f"increasing it. --context sets the context window of {context}."
        )
        self.fields = {"type": "exceed_context_size_error", "n_prompt_tokens": tokens}
        self.fields["n_ctx"] = context


class Answering:
    def __init__(
        self,
        llama: Llama,
        template: Template,
        name: str,
        seed: int | None,
        reasoning_format: str,
        recorder: Recorder | None,
    ) -> None:
        self.llama = llama
        self.name = name
        self.model = template.model
        self._turns = Turns(template, reasoning_format)
        self._seed = seed
        self._draft_max = llama.draft_max
        self._recorder = recorder
        self._control = {self.model.text([token]): token for token in self.model.control_tokens}

    def complete(self, request: Completion, usage: "Usage") -> Iterator[Part]:
        head = self._head("cmpl", "text_completion")
        choices = self._completions(request, usage)
        if request.stream:
            return _streamed(head, choices, request, usage)
        return iter([head | {"choices": list(choices)} | usage.fields()])

    def chat(self, request: Chat, usage: "Usage") -> Iterator[Part]:
        choices = self._chat_choices(request, self._turns.next_of(request), usage)
        if request.stream:
            return _streamed(
                self._head("chatcmpl", "chat.completion.chunk"), choices, request, usage
            )
        whole = _joined(choices, request)
        return iter(
            [self._head("chatcmpl", "chat.completion") | {"choices": whole} | usage.fields()]
        )

    def _completions(self, request: Completion, usage: "Usage") -> Iterator[Part]:
        prompts = request.prompts(self.model.vocab_size)
        schema = request.answer_schema()
        grammar = None if schema is None else json_grammar(schema)
        self._set_up(request, usage, [])
        for prompt in prompts:
            self._require_room(prompt_tokens(self.llama, prompt, None))
        for index in range(len(prompts) * request.n):
            prompt = prompts[index // request.n]
            own = {"logprobs": request.logprobs, "echo": request.echo, "stream": request.stream}
            made = self._create(request, prompt, index % request.n, grammar, **own)
            for part in made if request.stream else [made]:
                (choice,) = part["choices"]
                if choice["finish_reason"]:
                    usage.add(self.llama, request, is_new_prompt=not index % request.n)
                if not request.most_tokens:
                    choice = self._without_answer(part, prompt if request.echo else "")
                yield choice | {"index": index}

    def _without_answer(self, part: Part, echoed: str | list[int]) -> Part:
        """To read a prompt, a token was asked for after it. This takes that token out again."""
        (choice,) = part["choices"]
        lists = (choice["logprobs"] or {}).items()
        if not isinstance(echoed, str):
            echoed = self.llama.detokenize(echoed).decode(errors="ignore")
        return {
            "text": echoed,
            "logprobs": {name: items[:-1] for name, items in lists} or None,
            "finish_reason": choice["finish_reason"] and "length",
        }

    def _chat_choices(self, request: Chat, turn: Turn, usage: "Usage") -> Iterator[Part]:
        self._require_room(turn.prompt)
        self._set_up(request, usage, turn.layout.markers if turn.is_parsed else [])
        own = {"logprobs": request.top_logprobs if request.logprobs else None, "stream": True}
        for index in range(request.n):
            deltas = Deltas(turn)
            opening = [_choice(index, {"role": "assistant"})]
            if turn.continued and (request.echo or not request.stream):  # as llama-server does
                opening.append(_choice(index, {"content": turn.continued}))
            for part in self._create(request, turn.prompt, index, turn.grammar, **own):
                (piece,) = part["choices"]
                reason = piece["finish_reason"]
                yield from opening  # It waits for the first piece, so that a fault gets its status.
                opening = []
                if not request.most_tokens:
                    reason = reason and "length"
                elif (delta := deltas.add(piece["text"], ended=bool(reason))) or piece["logprobs"]:
                    yield _choice(index, delta, piece["logprobs"])
                if reason:
                    usage.add(self.llama, request, is_new_prompt=not index)
                    yield _choice(index, {}) | {"finish_reason": deltas.finish_reason(reason)}

    def _set_up(self, request: Request, usage: "Usage", markers: list[str]) -> None:
        llama = self.llama
        asked = request.draft_max
        llama.draft_max = self._draft_max if asked is None else None if asked == "auto" else asked
        seen = " ".join([*markers, *request.stops])
        shown = frozenset(
            token
            for text, token in self._control.items()
            if text in seen or not request.skip_special_tokens
        )
        scope = (usage.client, request.cache_salt) if request.cache_prompt else object()
        llama._served = Served(scope, shown, isinstance(request, Chat))
        if self._recorder:
            said = request.said() if isinstance(request, Chat) else ([], [])
            llama._watch = partial(self._recorder.watch, *said)

    def _create(
        self, request: Request, prompt: str | list[int], number: int, grammar: object, **own: Any
    ) -> Any:
        arguments = request.sampling(self.model)
        last = arguments.pop("repeat_last_n")
        self.llama.last_n_tokens_size = self.llama.n_ctx() if last < 0 else last
        if request.grammar:
            grammar = LlamaGrammar.from_string(request.grammar)
        seed = self._seed if request.seed is None else request.seed
        # A model may spell out its end token in a chat.
        ends = [self.model.text([self.model.eos])] if isinstance(request, Chat) else []
        arguments |= {
            "seed": -1 % 2**32 if seed in (None, -1) else (seed + number) % 2**32,
            "stop": [*request.stops, *filter(None, ends)],
            "max_tokens": request.most_tokens or 1,
            "grammar": grammar,
        }
        return self.llama.create_completion(prompt, **arguments, **own)

    def _require_room(self, prompt: list[int]) -> None:
        if len(prompt) >= (context := self.llama.n_ctx()):
            raise ContextFull(len(prompt), context)

    def _head(self, prefix: str, kind: str) -> Part:
        created = int(time.time())
        return {
            "id": f"{prefix}-{uuid.uuid4()}",
            "object": kind,
            "created": created,
            "model": self.name,
        }


class Usage:
    """Counts a request's tokens, over all of its choices. `client` is the number of its key."""

    def __init__(self, client: int = 0) -> None:
        self.client = client
        self.prompt = self.cached = self.written = 0
        self.timings: dict[str, float] = {}  # of the last choice

    def add(self, llama: Llama, request: Request, *, is_new_prompt: bool) -> None:
        counts = llama.speculation
        self.timings = counts.timings()
        self.written += counts.tokens + 1 if request.most_tokens else 0
        if is_new_prompt:
            self.prompt += counts.reused_tokens + counts.prompt_tokens
            self.cached += counts.reused_tokens

    def fields(self) -> Part:
        usage = {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.written,
            "total_tokens": self.prompt + self.written,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }
        return {"usage": usage, "timings": self.timings}


def _streamed(
    head: Part, choices: Iterable[Part], request: Request, usage: Usage
) -> Iterator[Part]:
    for choice in choices:
        timings = {"timings": usage.timings} if choice["finish_reason"] else {}
        yield head | {"choices": [choice]} | timings
    if request.stream_options.include_usage:
        yield head | {"choices": []} | usage.fields()


def _choice(index: int, delta: Delta, logprobs: Part | None = None) -> Part:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _joined(chunks: Iterable[Part], request: Chat) -> list[Part]:
    """Makes whole choices of a stream's."""
    choices: list[Part] = []
    for chunk in chunks:
        delta = chunk["delta"]
        if "role" in delta:
            scored: Part | None = {"content": [], "refusal": None} if request.logprobs else None
            message = {"role": "assistant", "content": ""}
            choices.append({"index": chunk["index"], "message": message, "logprobs": scored})
        choice = choices[-1]
        message = choice["message"]
        choice["finish_reason"] = chunk["finish_reason"]
        if chunk["logprobs"]:
            choice["logprobs"]["content"] += chunk["logprobs"]["content"]
        for part in delta.keys() & {"content", "reasoning_content"}:
            message[part] = message.get(part, "") + delta[part]
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                message.setdefault("tool_calls", []).append(call)
                del call["index"]
            else:
                function = message["tool_calls"][call["index"]]["function"]
                function["arguments"] += call["function"]["arguments"]
        if chunk["finish_reason"] and "tool_calls" in message:
            message["content"] = message["content"] or None
    return choices
