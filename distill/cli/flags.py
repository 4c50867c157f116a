"""Makes a command's flags from the fields of its record of options."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from distill.options import PLACEMENT

Command = Callable[..., None]


def flags_of(record: type) -> Callable[[Command], Command]:
    """The command gets these flags in its `**options`, beside the parameters that it names."""

    def decorate(command: Command) -> Command:
        fields = signature(record).parameters.values()
        flags = [_flag(field) for field in fields if get_origin(field.annotation) is Annotated]
        *own, _ = signature(command).parameters.values()
        flags += [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in own]
        command.__signature__ = Signature(flags)  # type: ignore[attr-defined]
        command.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return command

    return decorate


def _flag(field: Parameter) -> Parameter:
    kind, flag = get_args(field.annotation)
    panel = "Placement" if field.name in PLACEMENT else None
    option = Option(
        *flag.names, help=flag.help or None, metavar=flag.metavar, rich_help_panel=panel
    )
    return field.replace(kind=Parameter.KEYWORD_ONLY, annotation=Annotated[_typed_as(kind), option])


def _typed_as(kind: Any) -> Any:
    """Whatever may be a string is one on the command line, and a sequence is a repeated flag."""
    if any(get_origin(part) is Sequence for part in (kind, *get_args(kind)[:1])):
        return list[str]
    return str if str in get_args(kind) else kind
