"""Says what a request may hold. A field that is unknown here and in `unsupported` is ignored."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, StrictBool, model_validator

from distill.data.reading.rows import DEEPEST_ROW, is_too_deep
from distill.decode.grammars import Schema
from distill.decode.proposers import LONGEST_DRAFT
from distill.llamacpp import Model
from distill.llamacpp.chain import Sampling
from distill.server.unsupported import refuse_unsupported
from distill.templates.messages import Conversation, Fields, Function, TextPart, Tool
from distill.util.errors import BadValue

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Word = Annotated[int | str, Field(union_mode="left_to_right")]
Bias = Annotated[
    StrictBool | Annotated[float, Field(ge=-100, le=100)], Field(union_mode="left_to_right")
]
ReasoningFormat = Literal["none", "auto", "deepseek", "deepseek-legacy"]

_MOST_CHOICES = 128
_TOKEN_LIMIT = AliasChoices("max_tokens", "n_predict")
# A GGUF may give a default for each of these, as `general.sampling.*`.
_IN_THE_FILE = {
    **{name: name for name in ("top_k", "top_p", "min_p", "mirostat", "mirostat_tau")},
    "mirostat_eta": "mirostat_eta",
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}
_SAMPLING = {*_IN_THE_FILE, "typical_p", "presence_penalty", "frequency_penalty"}
# These are llama-server's samplers that we have, in their order, with the values that do nothing.
_OFF: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "infill": {},
    "temperature": {"temperature": 1},
}
_ALIASES = {"typical_p": "typ_p", "typical": "typ_p", "nucleus": "top_p", "temp": "temperature"}
_IDLE = ("dry", "top_n_sigma", "xtc", "")  # Their settings are refused unless they do nothing.


def _in_our_order(given: object) -> list[str]:
    names = map(str, given) if isinstance(given, list) else str(given).split(";")
    samplers = [_ALIASES.get(name, name) for name in names if name not in _IDLE]
    if samplers != [name for name in _OFF if name in samplers]:
        raise BadValue(f"samplers can only be in the order {', '.join(_OFF)}. Leave it out.")
    return samplers


Samplers = Annotated[list[str], BeforeValidator(_in_our_order)]


def describe(errors: Sequence[Any]) -> str:
    said = ((e["loc"], e["msg"].removeprefix("Value error, ")) for e in errors[:3])
    return "; ".join(f"{'.'.join(map(str, place))}: {fault}" for place, fault in said)


def require_known(tokens: Sequence[int], vocab_size: int, name: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise BadValue(f"{name} has an unknown token. Use ids under {vocab_size}.")


class Body(Fields):
    @model_validator(mode="before")
    @classmethod
    def _sound(cls, given: Any) -> Any:
        if is_too_deep(given):
            raise BadValue(f"it is nested over {DEEPEST_ROW} deep, the limit. Flatten it.")
        if isinstance(given, dict):
            refuse_unsupported(given, cls.model_fields)
            json.dumps(given, ensure_ascii=False).encode()  # raises at half of a surrogate pair
        return given


class StreamOptions(Fields):
    include_usage: bool = False


class WithSchema(Fields):
    given: Schema = Field({"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(WithSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: WithSchema | None = None


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return (
            self.content if isinstance(self.content, str) else "".join(p.text for p in self.content)
        )


class Settings(Body):
    """The sampling defaults are llama-server's."""

    temperature: float = Field(0.8, ge=0, le=100)
    top_p: Share = 0.95
    top_k: int = Field(40, ge=-1, lt=2**31)
    min_p: Share = 0.05
    typical_p: Share = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repeat_penalty: float = Field(
        1.0, gt=0, le=100, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: int = Field(64, ge=-1, le=1 << 22)
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: float = Field(5.0, gt=0, le=100)
    mirostat_eta: Share = 0.1
    # llama-server also takes pairs, a text for its tokens, and false for a ban.
    logit_bias: dict[Word, Bias] | list[tuple[Word, Bias]] = Field({})
    ignore_eos: bool = False
    samplers: Samplers | None = None  # Those that it leaves out do nothing.
    prediction: Prediction | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=64)] = Field([])
    skip_special_tokens: bool = True
    max_tokens: int = Field(-1, ge=-1, validation_alias=_TOKEN_LIMIT)
    grammar: str | None = None
    json_schema: Schema | None = None
    response_format: ResponseFormat | None = None
    n: int = Field(1, ge=1, le=_MOST_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_prompt: bool = True
    cache_salt: str | None = None
    draft_max: Annotated[int, Field(ge=0, le=LONGEST_DRAFT)] | Literal["auto"] | None = None

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        if self.grammar and self.answer_schema() is not None:
            raise BadValue("grammar and a schema can't both be followed. Give only one.")
        return self

    @property
    def most_tokens(self) -> int:
        """Gives -1 if only the context limits them."""
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """Says how many log-probabilities go beside each token's own, or None if none is wanted."""
        return None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def answer_schema(self) -> Schema | None:
        if (form := self.response_format) and form.type != "text":
            return (form.json_schema or form).given
        return self.json_schema

    @property
    def is_strict(self) -> bool:
        """Only OpenAI's form of a schema has this switch, and there it is off by default."""
        form = self.response_format
        return not form or form.type != "json_schema" or (form.json_schema or form).strict

    def sampling(self, model: Model, context: int) -> Sampling:
        values = self.model_dump(include=_SAMPLING)
        for name, key in _IN_THE_FILE.items():
            default = model.file.get(f"general.sampling.{key}")
            if name not in self.model_fields_set and isinstance(default, int | float):
                values[name] = type(values[name])(default)
        if (samplers := self.samplers) is not None:
            values |= {
                k: v for own, off in _OFF.items() if own not in samplers for k, v in off.items()
            }
            values["infill"] = "infill" in samplers
        biases = self._biases(model)
        banned = dict.fromkeys(model.end_tokens if self.ignore_eos else (), -math.inf)
        last = values.pop("repeat_last_n")
        return Sampling(
            **values, repeat_last_n=context if last < 0 else last, biases=biases | banned
        )

    def _biases(self, model: Model) -> dict[int, float]:
        given = self.logit_bias
        biases: dict[int, float] = defaultdict(float)
        for word, bias in given.items() if isinstance(given, dict) else given:
            if bias is True:
                raise BadValue(
                    "logit_bias has true for a token. Give a number, or false to ban it."
                )
            for token in [word] if isinstance(word, int) else model.tokenize(word, special=False):
                biases[token] += -math.inf if bias is False else bias
        require_known(list(biases), model.vocab_size, "logit_bias")
        return biases


class Completion(Settings):
    prompt: (
        str | list[int] | Annotated[list[str] | list[list[int]], Field(max_length=_MOST_CHOICES)]
    )
    max_tokens: int = Field(16, ge=-1, validation_alias=_TOKEN_LIMIT)
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self, vocab_size: int) -> list[str | list[int]]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        if self.echo and self.stream:
            raise BadValue("echo can't be streamed. Leave one of them out.")
        if self.echo and self.suffix:
            raise BadValue("echo can't go with a suffix. Leave one of them out.")
        for prompt in prompts:
            require_known([] if isinstance(prompt, str) else prompt, vocab_size, "the prompt")
        return prompts


class Chat(Settings, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    parallel_tool_calls: bool | None = None
    reasoning_format: ReasoningFormat | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        tools = self.callable_tools()
        if self.must_call and not tools:
            raise BadValue("tool_choice asks for a tool that is not in tools. Add it there.")
        if self.grammar and tools:
            raise BadValue("grammar and tools can't both be followed. Give only one.")
        if self.continue_final_message and not self.continues:
            raise BadValue("continue_final_message needs a last turn of the assistant's text.")
        return self

    @property
    def most_tokens(self) -> int:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def continues(self) -> bool:
        """Says whether the answer goes on from the last turn."""
        last = self.messages[-1]
        can = last.role == "assistant" and not (last.tool_calls or self.must_call)
        return can and self.continue_final_message is not False

    def said(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Gives the turns and the tools, as a template takes them."""
        return [message.for_template() for message in self.messages], self.listed_tools()

    def callable_tools(self) -> dict[str, Function]:
        tools = {tool.function.name: tool.function for tool in self.tools}
        if isinstance(choice := self.tool_choice, Tool):
            return {name: tool for name, tool in tools.items() if name == choice.function.name}
        return {} if choice == "none" else tools

    def template_values(self) -> dict[str, Any]:
        prompts = self.add_generation_prompt or self.continues
        return super().template_values() | {"add_generation_prompt": prompts}


class Tokenize(Body):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    tokens: list[int] = Field([])
