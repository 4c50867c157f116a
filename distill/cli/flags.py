"""Makes a command's flags from the fields of its record of options."""

from collections.abc import Callable, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin

from typer import Context, Option

from distill.options import PLACEMENT, SWITCHES, file_options, merged

Command = Callable[..., None]


def flags_of(record: type) -> Callable[[Command], Command]:
    """The command gets these flags in its `**options`, beside the parameters that it names."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(invocation: Context, **options: Any) -> None:
            if options.pop("config", None) is not None:
                given = {name: options[name] for name in options if _was_given(invocation, name)}
                options |= merged(record, invocation.meta["config"], given)
            command(**options)

        fields = signature(record).parameters.values()
        flags = [
            _flag(record, field) for field in fields if get_origin(field.annotation) is Annotated
        ]
        *own, _ = signature(command).parameters.values()
        flags += [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in own]
        flags.append(Parameter("invocation", Parameter.KEYWORD_ONLY, annotation=Context))
        call.__signature__ = Signature(flags)  # type: ignore[attr-defined]
        call.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return call

    return decorate


def _flag(record: type, field: Parameter) -> Parameter:
    kind, flag = get_args(field.annotation)
    is_config = field.name == "config"
    option = Option(
        *flag.names,
        help=flag.help or None,
        metavar=flag.metavar,
        rich_help_panel="Placement" if field.name in PLACEMENT else None,
        is_eager=is_config,
        callback=_config_reader(record) if is_config else None,
    )
    return field.replace(kind=Parameter.KEYWORD_ONLY, annotation=Annotated[_typed_as(kind), option])


def _config_reader(record: type) -> Callable[[Context, str | None], str | None]:
    """The file is read before the other flags, since it may have a required one."""

    def read(context: Context, value: str | None) -> str | None:
        if value is not None:
            context.meta["config"] = options = file_options(record, value)
            early = {"teacher": "teacher", **SWITCHES}
            context.default_map = {early[key]: options[key] for key in early.keys() & options}
        return value

    return read


def _was_given(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return bool(source and source.name == "COMMANDLINE")


def _typed_as(kind: Any) -> Any:
    """Whatever may be a string is one on the command line, and a sequence is a repeated flag."""
    if any(get_origin(part) is Sequence for part in (kind, *get_args(kind)[:1])):
        return list[str]
    return str if str in get_args(kind) else kind
