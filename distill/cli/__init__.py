"""Each command of the command line parses its flags, calls one public function, and prints."""

import io
import json
import os
import sys
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

import distill
from distill.cli.faults import explain
from distill.util.errors import DistillError, DoesNotFit
from distill.util.progress import note


def _examples(*commands: str) -> str:
    return "\n\n".join(["Examples:", *(f"distill {command}" for command in commands)])


app = typer.Typer(
    help="Make and measure speculative-decoding drafts for llama.cpp.",
    epilog=_examples(
        "plan --teacher model.gguf",
        "run --teacher model.gguf --budget 30m --out runs/mine",
        "serve --target model.gguf --draft runs/mine",
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_MODEL = "A hub id, a short name, a transformers folder or a GGUF."
Model = Annotated[str, Option(help=_MODEL, metavar="MODEL")]
Size = Annotated[str | None, Option(help="The student's parameters: 7b, 135M or 25%.")]
Data = Annotated[
    list[str] | None, Option(help="Prompts to answer, or a recording.", metavar="FILE")
]
Prompts = Annotated[str | None, Option(help="Measure on these, not the built-in.", metavar="FILE")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Threads = Annotated[int | None, Option(help="By default, the physical cores.")]
GpuLayers = Annotated[int | None, Option(help="Layers to offload, or -1. By default, what fits.")]
DraftGpuLayers = Annotated[int | None, Option(help="The draft's layers to offload.")]
CpuMoe = Annotated[int, Option(help="Layers whose experts stay in RAM; -1 is all.")]
CacheType = Annotated[str, Option(help="Of the target's KV cache: f16, q8_0 or q4_0.")]
Context = Annotated[int, Option(help="The most tokens in a prompt and its answer.")]
OwnContext = Annotated[int | None, Option(help="By default the model's own, or as much as fits.")]
_DRAFT = "A model, a run's folder, auto, mtp, lookup or self."
Draft = Annotated[str | None, Option(help=_DRAFT)]
DraftMax = Annotated[str, Option(help="Tokens drafted a step.", metavar="N|auto")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Out = Annotated[str | None, Option(help="The run folder; by default runs/TEACHER.")]
Budget = Annotated[str | None, Option(help="Wall-clock time: 90s, 30m (default), 2h.")]
Tokens = Annotated[str | None, Option(help="Instead of a budget, text to write: 200k.")]
Method = Annotated[str, Option(help="prune, align, eagle3, medusa, or auto: the fastest here.")]
Student = Annotated[str | None, Option(help="A small model to start from.", metavar="MODEL")]
Target = Annotated[str | None, Option(help="The GGUF you will run.", metavar="GGUF")]
TeacherUrl = Annotated[str | None, Option(help="A server to write its text.", metavar="URL")]
TeacherModel = Annotated[str | None, Option(help="Its name on that server.", metavar="NAME")]
Quant = Annotated[str, Option(help="The draft's quantisation, or auto: the fastest here.")]
Against = Annotated[list[str] | None, Option(help="Measure it too.", metavar="DRAFT")]
Accumulate = Annotated[int | None, Option(help="Batches in a step; by default, one a worker.")]
Thinking = Annotated[bool | None, Option(help="By default, as the chat template has it.")]
Until = Annotated[str, Option(help="generate, prune, train, export or eval.")]


def _show_version(asked: bool) -> None:
    if asked:
        from distill.cli.version import describe

        print(describe())
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", help="Show what is installed.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command(epilog=_examples("plan --teacher falcon-180b --size 7b --gpus 8xH100"))
def plan(
    teacher: Model,
    size: Size = None,
    out: Out = None,
    data: Data = None,
    budget: Budget = None,
    tokens: Tokens = None,
    method: Method = "auto",
    student: Student = None,
    target: Target = None,
    teacher_url: TeacherUrl = None,
    teacher_model: TeacherModel = None,
    quant: Quant = "auto",
    against: Against = None,
    accumulate: Accumulate = None,
    until: Until = "eval",
    gpus: Annotated[str | None, Option(help="Plan for another machine: 8xH100.")] = None,
    prompts: Prompts = None,
    device: Device = "auto",
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    draft_gpu_layers: DraftGpuLayers = None,
    n_cpu_moe: CpuMoe = 0,
    cache_type: CacheType = "f16",
    context: Context = 4096,
    seed: int = 0,
    thinking: Thinking = None,
    as_json: Json = False,
) -> None:
    """Show what run would make with the same options, and why."""
    options = _options(locals())
    for name in ("data", "against", "accumulate", "context", "seed", "teacher_model"):
        del options[name]  # none changes the plan
    _print(distill.plan_run(**options), "show_plan", as_json)


@app.command(epilog=_examples("run --teacher model.gguf --budget 60m --data requests.jsonl"))
def run(
    teacher: Model,
    size: Size = None,
    out: Out = None,
    data: Data = None,
    budget: Budget = None,
    tokens: Tokens = None,
    method: Method = "auto",
    student: Student = None,
    target: Target = None,
    teacher_url: TeacherUrl = None,
    teacher_model: TeacherModel = None,
    quant: Quant = "auto",
    against: Against = None,
    accumulate: Accumulate = None,
    until: Until = "eval",
    prompts: Prompts = None,
    device: Device = "auto",
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    draft_gpu_layers: DraftGpuLayers = None,
    n_cpu_moe: CpuMoe = 0,
    cache_type: CacheType = "f16",
    context: Context = 4096,
    seed: int = 0,
    thinking: Thinking = None,
    yes: Annotated[bool, Option("--yes", help="Don't ask, even if no gain is expected.")] = False,
    as_json: Json = False,
) -> None:
    """Make a draft for a model and measure it. The same command resumes."""
    options = _options(locals(), data=data or (), against=against or ())
    if not options.pop("yes") and _on_a_terminal():
        options["confirm"] = partial(typer.confirm, err=True)
    if os.environ.get("RANK", "0") == "0":  # Importing and fetching take some seconds.
        note(f"Planning a draft for {teacher}")
    try:
        report = distill.run(**options)
    except DoesNotFit as error:
        _print(error.plan, "show_refused_plan", as_json)
        raise
    if report:  # under torchrun, only the first worker has one
        _print(report, "show_report", as_json)


@app.command(
    epilog=_examples(
        "prune --teacher smollm2-360m --layers 26 --out pruned",
        "prune --teacher model.gguf --layers 28 --out shorter.gguf",
        "prune --teacher model.gguf --analyse --out layers.svg",
    )
)
def prune(
    teacher: Model,
    out: Annotated[str | None, Option(help="A new folder or GGUF.", metavar="PATH")] = None,
    size: Size = None,
    layers: Annotated[int | None, Option(help="How many layers to keep.")] = None,
    drop: Annotated[str | None, Option(help="Which layers to drop, from 0: 13-18,25.")] = None,
    width: Annotated[int | None, Option(help="The hidden size to keep.")] = None,
    heads: Annotated[int | None, Option(help="How many attention heads to keep.")] = None,
    kv_heads: Annotated[int | None, Option(help="How many KV heads to keep.")] = None,
    ffn: Annotated[int | None, Option(help="How many neurons to keep in each FFN.")] = None,
    repair: Annotated[bool, Option(help="Refit what the cut harms.")] = True,
    budget: Annotated[str | None, Option(help="Distil it too, ending after: 20m, 2h.")] = None,
    analyse: Annotated[
        bool, Option("--analyse", "--analyze", help="Only measure the layers.")
    ] = False,
    text: Annotated[str | None, Option(help="A plain corpus to use.", metavar="FILE")] = None,
    data: Data = None,
    tokens: Annotated[str, Option(help="How much text to fit the repair on.")] = "12k",
    device: Device = "auto",
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    seed: int = 0,
    as_json: Json = False,
) -> None:
    """Cut a model down and repair it. The same command resumes."""
    report = distill.prune_model(**_options(locals(), data=data or ()))
    _print(report, "show_analysis" if analyse else "show_pruning", as_json)


@app.command(epilog=_examples("export distilgpt2 --match model.gguf --out draft.gguf"))
def export(
    model: Annotated[str, Argument(help=_MODEL)],
    out: Annotated[str, Option(metavar="FILE.gguf")],
    match: Annotated[str | None, Option(help="Take its vocabulary.", metavar="TARGET")] = None,
    quant: Annotated[str | None, Option(help="F16, Q8_0, Q4_0, Q4_K_M and others.")] = None,
    head_tokens: Annotated[str | None, Option(help="Draft only the commonest: 16k.")] = None,
    as_json: Json = False,
) -> None:
    """Write a model as a GGUF."""
    _print(distill.export_gguf(**_options(locals())), "show_export", as_json)


@app.command(epilog=_examples("check --target model.gguf --draft draft.gguf"))
def check(target: Model, draft: Model, as_json: Json = False) -> None:
    """Say whether llama.cpp accepts a draft for a target. Exits 1 if not."""
    result = distill.check_draft(target, draft)
    _print(result, "show_check", as_json)
    raise typer.Exit(0 if result["compatible"] else 1)


@app.command("eval", epilog=_examples("eval --target model.gguf --draft draft.gguf --draft self"))
def evaluate(
    target: Model,
    drafts: Annotated[list[str], Option("--draft", help=_DRAFT, metavar="DRAFT")],
    prompts: Prompts = None,
    limit: Annotated[int | None, Option(help="Use only the first N prompts.")] = None,
    max_tokens: int = 96,
    temperature: float = 0.0,
    draft_max: DraftMax = "auto",
    report: Annotated[str | None, Option(help="Also write a page.", metavar="FILE.html")] = None,
    device: Device = "auto",
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    draft_gpu_layers: DraftGpuLayers = None,
    n_cpu_moe: CpuMoe = 0,
    cache_type: CacheType = "f16",
    context: Context = 4096,
    seed: int = 0,
    thinking: Thinking = None,
    as_json: Json = False,
) -> None:
    """Race drafts against plain decoding."""
    options = _options(locals(), draft_max=_length(draft_max))
    _print(distill.evaluate(**options), "show_report", as_json)


@app.command(epilog=_examples("chat --target model.gguf --draft draft.gguf Hello"))
def chat(
    target: Model,
    prompt: Annotated[
        str | None, Argument(help="Without one, each line of input is a turn.")
    ] = None,
    draft: Draft = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: int | None = None,
    temperature: float = 0.7,
    draft_max: DraftMax = "auto",
    colour: Annotated[
        bool, Option("--colour", "--color", help="Accepted tokens in green.")
    ] = False,
    device: Device = "auto",
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    draft_gpu_layers: DraftGpuLayers = None,
    n_cpu_moe: CpuMoe = 0,
    cache_type: CacheType = "f16",
    context: OwnContext = None,
    seed: int | None = None,
    thinking: Thinking = None,
    as_json: Json = False,
) -> None:
    """Talk to a model, and see how fast it answers."""
    result = distill.chat(**_options(locals(), draft_max=_length(draft_max), quiet=as_json))
    if as_json:
        print(json.dumps(result, indent=2))


@app.command(epilog=_examples("serve --target model.gguf --draft draft.gguf"))
def serve(
    target: Model,
    draft: Draft = None,
    draft_max: DraftMax = "auto",
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[
        list[str] | None, Option(help="Require one of these, or of $DISTILL_API_KEY's lines.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Let anyone in without a key.")] = False,
    device: Device = "auto",
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    draft_gpu_layers: DraftGpuLayers = None,
    n_cpu_moe: CpuMoe = 0,
    cache_type: CacheType = "f16",
    context: OwnContext = None,
    seed: Annotated[int | None, Option(help="For requests that give none.")] = None,
    thinking: Thinking = None,
    parallel: Annotated[int, Option(help="Requests that are decoded together.")] = 4,
    history: Annotated[int, Option(help="Tokens of earlier answers to draft from.")] = 0,
    record: Annotated[str | None, Option(help="Keep answers to train on.", metavar="DIR")] = None,
    record_limit: Annotated[
        str | None, Option(help="The oldest are deleted beyond this; at first 1GiB.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Let a lower limit delete answers.")] = False,
    cache_limit: Annotated[str, Option(help="Memory for earlier conversations.")] = "2GiB",
    reasoning_format: Annotated[
        str, Option(help="none leaves thinking in the content.")
    ] = "deepseek",
    chat_template_file: Annotated[
        str | None, Option(help="In place of the GGUF's template.", metavar="FILE")
    ] = None,
    cors_origins: Annotated[
        list[str] | None, Option(help="Let its pages call the server.", metavar="ORIGIN")
    ] = None,
) -> None:
    """Serve a model with its draft, in OpenAI's protocol."""
    options = _options(locals(), draft_max=_length(draft_max), cors_origins=cors_origins or ())
    if options.pop("yes"):
        options["confirm"] = lambda _: True
    elif _on_a_terminal():
        options["confirm"] = partial(typer.confirm, err=True)
    distill.serve(**options)


def _on_a_terminal() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def _length(draft_max: str) -> int | None:
    if draft_max != "auto" and not draft_max.isdecimal():
        raise DistillError(f"--draft-max is {draft_max}. Give a number, or auto.")
    return None if draft_max == "auto" else int(draft_max)


def _options(arguments: dict[str, Any], **parsed: Any) -> dict[str, Any]:
    """A command's flags are its function's keywords."""
    return {name: value for name, value in arguments.items() if name != "as_json"} | parsed


def _print(result: dict[str, Any], show: str, as_json: bool) -> None:
    from distill.cli import display

    if as_json:
        print(json.dumps(result, indent=2))
    else:
        getattr(display, show)(result)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the locale can't spell
    try:
        app(prog_name="distill")  # typer turns Ctrl-C into exit 130
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        note(f"error: {message}")
        sys.exit(2)
