"""Each command's options are one record, which gives both its keywords and its flags.

This module imports little, so that `--help` is quick.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    NamedTuple,
    ParamSpec,
    TypeVar,
    get_args,
    get_origin,
)

if TYPE_CHECKING:
    from distill.llamacpp import Placement

Keywords = ParamSpec("Keywords")
Options = TypeVar("Options")
Result = TypeVar("Result")

# Only the command line has these flags, as parameters of these names.
SWITCHES = {"yes": "yes", "json": "as_json"}


def command(
    record: Callable[Keywords, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Keywords, Result]]:
    """Turns a function of a `record` into one that takes the record's fields."""

    def decorate(function: Callable[[Options], Result]) -> Callable[Keywords, Result]:
        fields = signature(record).replace(return_annotation=signature(function).return_annotation)

        @wraps(function)
        def call(*args: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            try:
                given = fields.bind_partial(*args, **keywords).arguments
                if (file := given.pop("config", None)) is not None:
                    given = merged(record, file_options(record, file), given)
                fields.bind(**given)
            except TypeError as error:
                known = ", ".join(fields.parameters)
                raise TypeError(f"{function.__name__}(): {error}. It takes: {known}.") from None
            return function(record(**given))  # type: ignore[call-arg]

        call.__signature__ = fields  # type: ignore[attr-defined]
        return call

    return decorate


def file_options(record: Callable[..., object], file: str | Path) -> dict[str, Any]:
    from distill.formats.config import read_config

    fields = signature(record).parameters
    marked = {name: field.annotation for name, field in fields.items() if name != "config"}
    types = {name: get_args(own)[0] for name, own in marked.items() if get_origin(own) is Annotated}
    return read_config(file, types | dict.fromkeys(SWITCHES, bool))


def merged(record: Any, file: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What is given wins over the file's value, and over one that would do the same job."""
    given = {name: value for name, value in given.items() if value is not None}
    replaced = {*SWITCHES}.union(*(rivals for rivals in record.rivals if rivals & given.keys()))
    options = {name: value for name, value in file.items() if name not in replaced} | given
    if "train" in file and isinstance(given.get("train"), Mapping):
        options["train"] = file["train"] | dict(given["train"])
    return options


def listed(given: str | Path | Sequence[str | Path] | None) -> list[str]:
    """An option that takes several values takes one alone too."""
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given or ()))


class Flag(NamedTuple):
    """A field with this mark is on the command line too."""

    help: str = ""
    metavar: str | None = None
    names: tuple[str, ...] = ()  # By default, the field's name is the flag's.


MODEL_HELP = "A hub id, a short name, a transformers folder or a GGUF."
_DRAFT_HELP = "A model, a run's folder, auto, mtp, lookup or self."

File = str | Path | None
Model = Annotated[str | Path, Flag(MODEL_HELP, "MODEL")]
Draft = Annotated[File, Flag(_DRAFT_HELP)]
Size = Annotated[str | int | None, Flag("The student's parameters: 7b, 135M or 25%.")]
Data = Annotated[Sequence[str | Path], Flag("Prompts to answer, or a recording.", "FILE")]
Prompts = Annotated[File, Flag("Measure on these, not the built-in.", "FILE")]
Context = Annotated[int, Flag("The most tokens in a prompt and its answer.")]
OwnContext = Annotated[int | None, Flag("By default the model's own, or as much as fits.")]
Thinking = Annotated[bool | None, Flag("By default, as the chat template has it.")]
Seed = Annotated[int, Flag()]
Confirm = Callable[[str], bool] | None


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    device: Annotated[str, Flag("auto, cpu, cuda or mps.")] = "auto"
    threads: Annotated[int | None, Flag("By default, the physical cores.")] = None
    gpu_layers: Annotated[int | None, Flag("Layers to offload, or -1. By default, what fits.")] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class PlacementOptions(DeviceOptions):
    draft_gpu_layers: Annotated[int | None, Flag("The draft's layers to offload.")] = None
    n_cpu_moe: Annotated[int, Flag("Layers whose experts stay in RAM; -1 is all.")] = 0
    moe_cache: Annotated[str | int | None, Flag("VRAM for the latest of those: 4GiB.")] = None
    cache_type: Annotated[str, Flag("Of the target's KV cache: f16, q8_0 or q4_0.")] = "f16"

    def place(self) -> "Placement":
        from distill.llamacpp import place

        return place(**{name: getattr(self, name) for name in PLACEMENT})


PLACEMENT = tuple(signature(PlacementOptions).parameters)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    config: Annotated[File, Flag("Any of these flags, and a train table.", "FILE.toml")] = None
    train: Mapping[str, Any] | None = None  # as that table
    log_with: Annotated[
        Sequence[str], Flag("Send the metrics there too: tensorboard, wandb.", "TRACKER")
    ] = ()

    rivals: ClassVar[tuple[set[str], ...]] = ()  # The command takes only one option of each.


@dataclass(frozen=True)
class RunOptions(TrainingOptions, PlacementOptions):
    teacher: Model
    _: KW_ONLY
    size: Size = None
    out: Annotated[File, Flag("The run folder; by default runs/TEACHER.")] = None
    data: Annotated[Sequence[str | Path], Flag("Prompts, a recording or a run.", "FILE")] = ()
    language: Annotated[str | None, Flag("The language that you use it in: de, German.")] = None
    text: Annotated[File, Flag("A corpus for the teacher to score.", "CORPUS")] = None
    text_weight: Annotated[float | None, Flag("Its share of the text; 0.75 by default.")] = None
    writer: Annotated[str, Flag("Who writes the text: teacher, a small model, or auto.")] = "auto"
    budget: Annotated[str | float | None, Flag("Wall-clock time: 90s, 30m (the usual), 2h.")] = None
    tokens: Annotated[str | int | None, Flag("Instead of a budget, text to write: 200k.")] = None
    method: Annotated[str, Flag("prune, align, tune, eagle3, dspark, medusa, or auto.")] = "auto"
    student: Annotated[File, Flag("A small model, a head or a run to start from.", "MODEL")] = None
    target: Annotated[File, Flag("The GGUF you will run.", "GGUF")] = None
    teacher_url: Annotated[str | None, Flag("A server to write its text.", "URL")] = None
    teacher_model: Annotated[str | None, Flag("Its name on that server.", "NAME")] = None
    quant: Annotated[str, Flag("The draft's quantisation, or auto: the fastest here.")] = "auto"
    against: Annotated[Sequence[str | Path], Flag("Measure it too.", "DRAFT")] = ()
    accumulate: Annotated[int | None, Flag("Batches in a step; by default, one a worker.")] = None
    share: Annotated[
        bool, Flag("Fill share/ even if it learnt from your own text.", names=("--share",))
    ] = False
    until: Annotated[str, Flag("generate, prune, train, export or eval.")] = "eval"
    prompts: Prompts = None
    context: Context = 4096
    seed: Seed = 0
    thinking: Thinking = None
    confirm: Confirm = None
    show_plan: Callable[[dict[str, Any]], None] | None = None  # before a long run is proposed

    rivals = ({"budget", "tokens"},)


@dataclass(frozen=True, kw_only=True)
class PlanOptions(RunOptions):
    gpus: Annotated[str | None, Flag("Plan for another machine: 8xH100.")] = None


@dataclass(frozen=True)
class PruneOptions(TrainingOptions, DeviceOptions):
    teacher: Model
    out: Annotated[File, Flag("A new folder or GGUF.", "PATH")] = None
    _: KW_ONLY
    size: Annotated[str | int | None, Flag("Parameters or bytes: 7b, 70%, 12GiB.")] = None
    layers: Annotated[int | None, Flag("How many layers to keep.")] = None
    experts: Annotated[int | None, Flag("How many experts to keep in each layer.")] = None
    drop: Annotated[str | Sequence[int] | None, Flag("Layers to drop, from 0: 13-18,25.")] = None
    width: Annotated[int | None, Flag("The hidden size to keep.")] = None
    heads: Annotated[int | None, Flag("How many attention heads to keep.")] = None
    kv_heads: Annotated[int | None, Flag("How many KV heads to keep.")] = None
    ffn: Annotated[int | None, Flag("How many neurons to keep in each FFN.")] = None
    repair: Annotated[bool, Flag("Refit what the cut harms.")] = True
    compare: Annotated[bool, Flag("Measure what the result can still do.")] = True
    budget: Annotated[str | float | None, Flag("Distil it too, ending after: 20m, 2h.")] = None
    analyse: Annotated[bool, Flag("Only measure its parts.", names=("--analyse", "--analyze"))] = (
        False
    )
    text: Annotated[File, Flag("A plain corpus to use.", "FILE")] = None
    data: Data = ()
    tokens: Annotated[str | int, Flag("How much text to fit the repair on.")] = "12k"
    seed: Seed = 0

    rivals = ({"size", "layers", "drop"}, {"size", "experts"}, {"text", "data"})


@dataclass(frozen=True)
class EvalOptions(PlacementOptions):
    target: Model
    drafts: Annotated[Sequence[str | Path], Flag(_DRAFT_HELP, "DRAFT", ("--draft",))]
    _: KW_ONLY
    prompts: Prompts = None
    limit: Annotated[int | None, Flag("Use only the first N prompts.")] = None
    max_tokens: Annotated[int, Flag()] = 96
    temperature: Annotated[float, Flag()] = 0.0
    draft_max: int | None = None
    report: Annotated[File, Flag("Also write a page.", "FILE.html")] = None
    context: Context = 4096
    seed: Seed = 0
    thinking: Thinking = None


@dataclass(frozen=True)
class ChatOptions(PlacementOptions):
    target: Model
    draft: Draft = None
    prompt: str | None = None
    _: KW_ONLY
    system: Annotated[str | None, Flag("A system message.")] = None
    max_tokens: Annotated[int | None, Flag()] = None
    temperature: Annotated[float, Flag()] = 0.7
    draft_max: int | None = None
    colour: Annotated[bool, Flag("Accepted tokens in green.", names=("--colour", "--color"))] = (
        False
    )
    quiet: bool = False
    context: OwnContext = None
    seed: Annotated[int | None, Flag()] = None
    thinking: Thinking = None


@dataclass(frozen=True)
class ServeOptions(PlacementOptions):
    target: Model
    draft: Draft = None
    _: KW_ONLY
    draft_max: int | None = None
    alias: Annotated[str | None, Flag("The model's name in replies.", "NAME")] = None
    host: Annotated[str, Flag()] = "127.0.0.1"
    port: Annotated[int, Flag()] = 8000
    api_key: Annotated[
        Sequence[str] | None, Flag("Require one of these, or of $DISTILL_API_KEY's lines.")
    ] = None
    public: Annotated[bool, Flag("Let anyone in without a key.", names=("--public",))] = False
    context: OwnContext = None
    parallel: Annotated[int, Flag("Requests that are decoded together.")] = 4
    seed: Annotated[int | None, Flag("For requests that give none.")] = None
    thinking: Thinking = None
    history: Annotated[int, Flag("Tokens of earlier answers to draft from.")] = 0
    record: Annotated[File, Flag("Keep answers to train on.", "DIR")] = None
    record_limit: Annotated[
        str | int | None, Flag("The oldest are deleted beyond this; at first 1GiB.")
    ] = None
    cache_limit: Annotated[str | int, Flag("Memory for earlier conversations.")] = "2GiB"
    reasoning_format: Annotated[str, Flag("none leaves thinking in the content.")] = "deepseek"
    chat_template_file: Annotated[File, Flag("In place of the GGUF's template.", "FILE")] = None
    cors_origins: Annotated[Sequence[str], Flag("Let its pages call the server.", "ORIGIN")] = ()
    confirm: Confirm = None
