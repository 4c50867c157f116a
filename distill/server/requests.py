"""Says what a request may hold, and turns it into arguments. Unknown fields are ignored."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Json, model_validator

from distill.data.reading.rows import DEEPEST_ROW, is_too_deep
from distill.decode.proposers import LONGEST_DRAFT
from distill.llamacpp.stock import LlamaGrammar
from distill.util.errors import BadValue

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]

_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "logit_bias", "stream"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty"),
}


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(_Fields):
    include_usage: bool = False


class Request(_Fields):
    """The sampling defaults are llama-server's."""

    temperature: float = Field(0.8, ge=0, le=100)
    top_p: Share = 0.95
    top_k: int = Field(40, ge=-1, lt=2**31)
    min_p: Share = 0.05
    typical_p: Share = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repeat_penalty: float = Field(1.0, gt=0, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=64)] = []
    max_tokens: int = Field(-1, ge=-1)
    grammar: str | None = None
    n: Literal[1] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    draft_max: Annotated[int, Field(ge=0, le=LONGEST_DRAFT)] | Literal["auto"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _shallow(cls, given: Any) -> Any:
        if is_too_deep(given):
            raise BadValue(f"it is nested over {DEEPEST_ROW} deep, the limit. Flatten it.")
        return given

    def arguments(self, vocab_size: int) -> dict[str, Any]:
        if not all(0 <= token < vocab_size for token in self.logit_bias or ()):
            raise BadValue(f"logit_bias names an unknown token. Use ids under {vocab_size}.")
        if self.max_tokens == 0:
            raise BadValue("max_tokens is 0. Give 1 or more, or leave it out.")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return self.model_dump(include=_SAMPLING) | {
            "stop": [stop for stop in stops if stop],
            "max_tokens": self.max_tokens,
            "grammar": LlamaGrammar.from_string(self.grammar) if self.grammar else None,
        }


class Completion(Request):
    prompt: str | list[int] | Annotated[list[str], Field(min_length=1, max_length=1)]
    max_tokens: int = Field(16, ge=-1)
    logprobs: Alternatives | None = None
    echo: bool = False

    def arguments(self, vocab_size: int) -> dict[str, Any]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str):
            prompt = prompt[0]
        if self.echo and (self.stream or not isinstance(prompt, str)):
            raise BadValue("echo needs a prompt of text, and no streaming.")
        if isinstance(prompt, list) and not all(0 <= token < vocab_size for token in prompt):
            raise BadValue(f"the prompt has an unknown token. Use ids under {vocab_size}.")
        own = {"prompt": prompt, "logprobs": self.logprobs, "echo": self.echo}
        return super().arguments(vocab_size) | own


class TextPart(_Fields):
    type: Literal["text"]
    text: str


class Called(_Fields):
    name: str
    # OpenAI sends JSON in a string; templates expect the object.
    arguments: Json[dict[str, Any]] | dict[str, Any] | str = Field({}, union_mode="left_to_right")


class ToolCall(_Fields):
    id: str = ""
    type: str = "function"
    function: Called


class Message(_Fields):
    model_config = ConfigDict(extra="allow")  # for the template

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart] = ""
    tool_calls: list[ToolCall] | None = None

    def for_template(self) -> dict[str, Any]:
        parts = self.content
        return self.model_dump(exclude_none=True) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": parts if isinstance(parts, str) else "\n".join(p.text for p in parts),
        }


class Function(_Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object"}


class Tool(_Fields):
    type: Literal["function"] = "function"
    function: Function


class Schema(_Fields):
    given: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Chat(Request):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"

    def arguments(self, vocab_size: int) -> dict[str, Any]:
        arguments = super().arguments(vocab_size) | {
            "messages": [message.for_template() for message in self.messages],
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }
        if (form := self.response_format) and form.type != "text":
            arguments["grammar"] = _grammar_of((form.json_schema or form).given)
        if self.tools and self.tool_choice != "none":
            arguments["tools"] = [tool.model_dump() for tool in self.tools]
        if forced := self._forced_tool():
            _grammar_of(forced.function.parameters)  # the stock class would ignore a bad schema
            arguments["tool_choice"] = forced.model_dump()
        return arguments

    def _forced_tool(self) -> Tool | None:
        if self.tool_choice in ("none", "auto"):
            return None
        named = self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else None
        tools = [tool for tool in self.tools if named in (None, tool.function.name)]
        if len(tools) != 1:
            raise BadValue("tool_choice must settle on one of the tools. Name the one to call.")
        return tools[0]


def _grammar_of(schema: dict[str, Any]) -> LlamaGrammar:
    try:
        return LlamaGrammar.from_json_schema(json.dumps(schema))
    except Exception as error:  # the converter raises whatever it trips on
        raise BadValue(f"the JSON schema can't be used: {error!r}. Simplify it.") from None
