"""Describes a conversation's turns and tools, as OpenAI's chat protocol writes them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, model_validator

from distill.util.errors import BadValue

Schema = dict[str, Any]

_RESERVED = {"self", "messages", "tools"}  # The template gets these from the request itself.


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Called(Fields):
    name: str
    # OpenAI sends JSON in a string; templates expect the object.
    arguments: Json[dict[str, Any]] | dict[str, Any] | str = Field({}, union_mode="left_to_right")


class ToolCall(Fields):
    id: str = ""
    type: str = "function"
    function: Called


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # for the template

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart] = ""
    tool_calls: list[ToolCall] | None = None

    def for_template(self) -> dict[str, Any]:
        parts = self.content
        unset = set() if self.tool_calls else {"tool_calls"}  # Templates test for the key.
        return self.model_dump(exclude_none=True, exclude=unset) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": parts if isinstance(parts, str) else "\n".join(p.text for p in parts),
        }


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}}
    strict: bool | None = None  # Unless it is true, what can't be enforced is let through.


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Fields):
    """These fields of a chat request decide its prompt."""

    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    @model_validator(mode="after")
    def _sets_nothing_reserved(self) -> Self:
        if taken := sorted(_RESERVED & self.chat_template_kwargs.keys()):
            raise BadValue(f"chat_template_kwargs can't set {taken[0]}. Leave it out.")
        return self

    def listed_tools(self) -> list[dict[str, Any]]:
        tools = [] if self.tool_choice == "none" else self.tools
        return [tool.model_dump(exclude={"function": {"strict"}}) for tool in tools]

    def template_values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if self.reasoning_effort == "none":
            values["enable_thinking"] = False
        elif self.reasoning_effort:
            values["reasoning_effort"] = self.reasoning_effort
        if self.enable_thinking is not None:
            values["enable_thinking"] = self.enable_thinking
        return values | self.chat_template_kwargs
