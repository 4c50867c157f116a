"""Describes a conversation's turns and tools, as OpenAI's chat protocol writes them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Json, model_validator

Schema = dict[str, Any]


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
    strict: bool | None = None  # With False, keywords that can't be enforced are let through.


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function
