"""Each reply is a view of the engine's events, whole or in the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from distill.engine.events import Echo, End, Event, Text
from distill.engine.logprobs import CompletionLogprobs, chat_logprobs
from distill.engine.scoring import Scored
from distill.llamacpp import Model
from distill.server.chat.parsing import Part
from distill.server.chat.turn import Deltas, Turn, new_call_id
from distill.server.requests import Chat, Completion, Settings

Json = dict[str, Any]

_FIELDS = {"thoughts": "reasoning_content", "content": "content"}


class Usage:
    """Counts a request's tokens, over all of its choices."""

    def __init__(self) -> None:
        self.prompt = self.cached = self.written = 0
        self.predicted: Counter[str] = Counter()  # It is empty without a prediction.
        self.timings: dict[str, float] = {}  # of the choice that ended last

    def add(self, end: End, asked: Settings, index: int) -> None:
        self.timings = end.counts.timings()
        self.written += end.counts.tokens + 1 if asked.most_tokens else 0
        if asked.prediction:
            right, drafted = end.counts.prediction_accepted, end.counts.prediction_drafted
            self.predicted["accepted_prediction_tokens"] += right
            self.predicted["rejected_prediction_tokens"] += drafted - right
        if not index % asked.n:  # The other choices have the same prompt.
            self.prompt += end.counts.reused_tokens + end.counts.prompt_tokens
            self.cached += end.counts.reused_tokens

    def fields(self) -> Json:
        usage = {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.written,
            "total_tokens": self.prompt + self.written,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }
        details = {"completion_tokens_details": dict(self.predicted)} if self.predicted else {}
        return {"usage": usage | details, "timings": self.timings}


class Reply(ABC):
    usage: Usage
    ends_in_done = True  # Its stream's last line says so.

    def first_chunks(self) -> Iterator[Json]:
        """Gives what a stream sends before the prompt is read."""
        return iter(())

    def heartbeat(self) -> Json | None:
        """Gives what keeps a client waiting, if a comment would not."""
        return None

    def failure(self, body: Json) -> Iterator[Json]:
        yield body

    @abstractmethod
    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        """Takes in an event of one choice, and gives what a stream sends for it."""

    @abstractmethod
    def last_chunks(self) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """Call once it has taken in every event."""


class _Choices(Reply):
    """This is what a completion and a chat have in common."""

    kinds: tuple[str, str, str]  # what starts its id, the whole's `object`, and a chunk's

    def __init__(self, asked: Settings, model: Model, name: str, shown: frozenset[int]) -> None:
        self.asked = asked
        self.name = name
        self.usage = Usage()
        self.reasons: dict[int, str] = {}
        self._model = model
        self._shown = shown
        self._scores: dict[int, list[Scored]] = defaultdict(list)
        self._head = {"id": f"{self.kinds[0]}-{uuid.uuid4()}", "created": int(time.time())}

    def last_chunks(self) -> Iterator[Json]:
        if self.asked.stream_options.include_usage:
            yield self._with([], self.kinds[2]) | self.usage.fields()

    def whole(self) -> Json:
        choices = [self._whole_choice(index) for index in sorted(self.reasons)]
        return self._with(choices, self.kinds[1]) | self.usage.fields()

    @abstractmethod
    def _whole_choice(self, index: int) -> Json: ...

    def _scored(self, index: int, scores: Sequence[Scored]) -> list[Scored]:
        """Keeps as many alternatives as were asked for, since a recording may need more."""
        if (count := self.asked.alternatives) is None:
            return []
        kept = [s._replace(top=s.top[:count], top_logprobs=s.top_logprobs[:count]) for s in scores]
        self._scores[index] += kept
        return kept

    def _chunk(self, index: int, fields: Json, reason: str | None = None) -> Json:
        choice = {"index": index, "logprobs": None} | fields | {"finish_reason": reason}
        timings = {"timings": self.usage.timings} if reason else {}
        return self._with([choice], self.kinds[2]) | timings

    def _with(self, choices: list[Json], kind: str) -> Json:
        return self._head | {"object": kind, "model": self.name, "choices": choices}


class CompletionReply(_Choices):
    kinds = "cmpl", "text_completion", "text_completion"

    def __init__(self, asked: Completion, model: Model, name: str, shown: frozenset[int]) -> None:
        super().__init__(asked, model, name, shown)
        self._prompts = asked.prompts(model.vocab_size)
        self._echo = asked.echo
        self._pieces: dict[int, list[str]] = defaultdict(list)
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Echo) and event.scored:
            self._scored(index, [event.scored])
        elif isinstance(event, Text | End):
            text = event.text if isinstance(event, Text) else ""
            self._pieces[index].append(text)
            scores = self._scored(index, event.scores)
            if isinstance(event, End):
                self.usage.add(event, self.asked, index)
                self.reasons[index] = event.reason
            if self.asked.stream:
                logprobs = self._logprobs_of(index).of(scores) if scores else None
                yield self._chunk(
                    index, {"text": text, "logprobs": logprobs}, self.reasons.get(index)
                )

    def _whole_choice(self, index: int) -> Json:
        echoed = self._prompts[index // self.asked.n] if self._echo else ""
        if not isinstance(echoed, str):
            echoed = b"".join(self._model.piece(t, False) for t in echoed).decode(errors="ignore")
        is_scored = self.asked.alternatives is not None
        return {
            "text": echoed + "".join(self._pieces[index]),
            "index": index,
            "logprobs": self._logprobs_of(index).of(self._scores[index]) if is_scored else None,
            "finish_reason": self.reasons[index],
        }

    def _logprobs_of(self, index: int) -> CompletionLogprobs:
        offset = 0 if self._echo else len(self._prompts[index // self.asked.n])
        return self._logprobs.setdefault(
            index, CompletionLogprobs(self._model, offset, self._shown)
        )


class ChatReply(_Choices):
    kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, asked: Chat, model: Model, name: str, shown: frozenset[int], turn: Turn
    ) -> None:
        super().__init__(asked, model, name, shown)
        # As in llama-server, a whole reply starts with the turn that it continues.
        self._opening = turn.continued if asked.echo or not asked.stream else ""
        self._deltas: dict[int, Deltas] = defaultdict(lambda: Deltas(turn))
        self._parts: dict[int, list[Part]] = defaultdict(list)
        self._calls: Counter[int] = Counter()

    def parts(self, index: int, event: Text | End) -> list[Part]:
        """Takes in an event of one choice, and gives what it adds to the message."""
        deltas = self._deltas[index]
        ended = isinstance(event, End)
        parts = deltas.add(event.text if isinstance(event, Text) else "", ended=ended)
        if not self.asked.most_tokens:
            parts = []
        self._parts[index] += parts
        if isinstance(event, End):
            self.usage.add(event, self.asked, index)
            self.reasons[index] = deltas.finish_reason(event.reason)
        return parts

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        if not isinstance(event, Text | End):
            return
        is_first = index not in self._deltas
        parts = self.parts(index, event)
        scores = self._scored(index, event.scores)
        if not self.asked.stream:
            return
        if is_first:
            yield self._chunk(index, {"delta": {"role": "assistant"}})
            if self._opening:
                yield self._chunk(index, {"delta": {"content": self._opening}})
        if parts or scores:
            logprobs = chat_logprobs(self._model, scores, self._shown) if scores else None
            yield self._chunk(index, {"delta": self._joined(index, parts), "logprobs": logprobs})
        if isinstance(event, End):
            yield self._chunk(index, {"delta": {}}, self.reasons[index])

    def _whole_choice(self, index: int) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        message |= self._joined(index, self._parts[index])
        message["content"] = self._opening + message["content"]
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        logprobs = None
        if self.asked.alternatives is not None:
            logprobs = chat_logprobs(self._model, self._scores[index], self._shown)
        choice = {"index": index, "message": message, "logprobs": logprobs}
        return choice | {"finish_reason": self.reasons[index]}

    def _joined(self, index: int, parts: list[Part]) -> Json:
        """A call's id and name are sent once, since clients join whatever comes."""
        texts: dict[str, list[str]] = defaultdict(list)
        calls: dict[int, Json] = {}
        arguments: dict[int, list[str]] = defaultdict(list)
        for kind, text in parts:
            if kind in _FIELDS:
                texts[_FIELDS[kind]].append(text)
                continue
            self._calls[index] += kind == "call"
            number = self._calls[index] - 1
            call = calls.setdefault(number, {"index": number, "function": {}})
            if kind == "call":
                call |= {"id": new_call_id(), "type": "function", "function": {"name": text}}
            else:
                arguments[number].append(text)
        for number, call in calls.items():
            call["function"]["arguments"] = "".join(arguments[number])
        joined: Json = {field: "".join(pieces) for field, pieces in texts.items()}
        return joined | ({"tool_calls": list(calls.values())} if calls else {})
