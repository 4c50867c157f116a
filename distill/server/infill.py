"""Fills in the middle of a text, for an editor. The protocol is llama-server's."""

import math
import re
import time
from collections.abc import Iterator
from functools import partial
from typing import Literal

from pydantic import Field

from distill.engine.events import End, Event, Text
from distill.llamacpp import Model
from distill.server.replies import Json, Reply, Usage
from distill.server.requests import Settings
from distill.templates.messages import Fields
from distill.util.errors import BadValue

_AROUND = 2048  # tokens at most around the cursor, of which a quarter come after it
_SNIPPET = "\n\n--- snippet ---\n\n"  # Models without a token for a file get this.


class Chunk(Fields):
    text: str
    filename: str = "tmp"


class Infill(Settings):
    input_prefix: str
    input_suffix: str
    input_extra: list[Chunk] = Field([])  # from other files
    prompt: str = ""  # the start of the cursor's line
    n: Literal[1] = 1
    n_indent: int = Field(0, ge=0, le=1024)
    t_max_predict_ms: float = -1
    response_fields: list[str] = Field([])

    def tokens(self, model: Model, context: int) -> tuple[list[int], bool]:
        """Says too whether any were left out, which are those furthest from the cursor."""
        plain = partial(model.tokenize, special=False)
        room = context - min(max(self.max_tokens, 64), context // 4) - 4
        around = min(_AROUND, room)
        prefix, suffix = plain(self.input_prefix) + plain(self.prompt), plain(self.input_suffix)
        before, after = _last(prefix, around * 3 // 4), suffix[: around // 4]
        extra = self._other_files(model)
        others = _last(extra, room - len(before) - len(after))
        is_cut = len(before + after + others) < len(prefix + suffix + extra)
        return infill_prompt(model, before, after, others), is_cut

    def _other_files(self, model: Model) -> list[int]:
        plain = partial(model.tokenize, special=False)
        repository, file = model.repository_tokens
        tokens = [repository, *plain("myproject\n")] if repository >= 0 else []
        for chunk in self.input_extra:
            tokens += [file, *plain(chunk.filename + "\n")] if file >= 0 else plain(_SNIPPET)
            tokens += plain(chunk.text)
        return tokens + [file, *plain("filename\n")] * (file >= 0)


def infill_prompt(
    model: Model, prefix: list[int], suffix: list[int], others: list[int]
) -> list[int]:
    if not (marks := model.infill_tokens):
        raise BadValue(f"{model.name} has no tokens for filling in a gap. Serve a model that has.")
    bos = model.vocabulary.added_bos
    return [
        *others,
        *([] if bos is None else [bos]),
        marks[0],
        *prefix,
        marks[1],
        *suffix,
        marks[2],
    ]


class LineLimits:
    """Ends an answer at a line that is indented too little, or once it is late and has a line."""

    def __init__(self, asked: Infill) -> None:
        self._shallow = re.compile(rb"\n[ \t]{0,%d}(?=[^ \t])" % max(asked.n_indent - 1, 0))
        self._indent = asked.n_indent
        self._seconds = asked.t_max_predict_ms / 1000 if asked.t_max_predict_ms > 0 else math.inf
        self._began: float | None = None
        self._line = 0  # The last starts here.

    def __call__(self, text: bytearray) -> int | None:
        self._began = self._began or time.monotonic()
        if self._indent and (found := self._shallow.search(text, self._line)):
            return found.end()
        self._line = max(last := text.rfind(b"\n", self._line), self._line)
        return len(text) if last >= 0 and time.monotonic() - self._began > self._seconds else None


class InfillReply(Reply):
    ends_in_done = False

    def __init__(self, asked: Infill, name: str, *, is_truncated: bool) -> None:
        self.usage = Usage()
        self._asked = asked
        self._fields = {"model": name, "stop": True, "truncated": is_truncated}
        self._pieces: list[str] = []

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Text):
            self._pieces.append(event.text)
            yield {"content": event.text, "stop": False}
        elif isinstance(event, End):
            self.usage.add(event, self._asked, index)
            self._fields["stop_type"] = "limit" if event.reason == "length" else "eos"

    def last_chunks(self) -> Iterator[Json]:
        yield self._with("")

    def whole(self) -> Json:
        return self._with("".join(self._pieces))

    def _with(self, content: str) -> Json:
        usage = self.usage
        timings = dict(usage.timings)
        for part in ("prompt", "predicted"):
            count, spent = timings[f"{part}_n"], timings[f"{part}_ms"]
            timings[f"{part}_per_token_ms"] = spent / max(count, 1)
            timings.setdefault(f"{part}_per_second", 1000 * count / spent if spent else 0)
        whole: Json = self._fields | {"content": content, "timings": timings}
        whole |= {"tokens_evaluated": usage.prompt, "tokens_predicted": usage.written}
        whole["tokens_cached"] = usage.prompt + usage.written
        if not (names := self._asked.response_fields):
            return whole
        flat = whole | {f"timings/{name}": value for name, value in timings.items()}
        return {name: flat[name] for name in names if name in flat}


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
