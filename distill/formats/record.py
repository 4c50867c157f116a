"""A record is JSON that is stored or printed, with a type for each key."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from distill.util.errors import Damaged

Json = dict[str, Any]


class Record(BaseModel):
    """A field that was never given stays out of the JSON, and an unknown key stays in."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    @classmethod
    def from_json(cls, stored: Json, migrate: Callable[[Json], Json], path: Path) -> Self:
        try:
            return cls.model_validate(migrate(stored))
        except (TypeError, KeyError, AttributeError):
            raise Damaged(f"{path} is damaged. Restore it.") from None
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            raise Damaged(f"{path} is damaged at {key}: {fault['msg']}. Restore it.") from None

    def to_json(self) -> Json:
        return self.model_dump(exclude_unset=True)


class ShapeSummary(Record):
    family: str | None = None
    parameters: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    experts: int = 0  # in each layer
