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
from distill.cli.flags import flags_of
from distill.options import (
    MODEL_HELP,
    ChatOptions,
    EvalOptions,
    PlanOptions,
    PruneOptions,
    RunOptions,
    ServeOptions,
)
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

DraftMax = Annotated[str, Option(help="Tokens drafted a step.", metavar="N|auto")]
Model = Annotated[str, Option(help=MODEL_HELP, metavar="MODEL")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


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
@flags_of(PlanOptions)
def plan(as_json: Json = False, **options: Any) -> None:
    """Show what run would make with the same options, and why."""
    _print(distill.plan_run(**options), "show_plan", as_json)


@app.command(epilog=_examples("run --teacher model.gguf --budget 60m --data requests.jsonl"))
@flags_of(RunOptions)
def run(
    yes: Annotated[
        bool, Option("--yes", help="Don't ask before a long run, or one with no gain.")
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Make a draft for a model and measure it. The same command resumes."""
    if yes or _on_a_terminal():
        options["confirm"] = (lambda _: True) if yes else partial(typer.confirm, err=True)
    if not as_json:
        options["show_plan"] = partial(_print, show="show_plan", as_json=False)
    if os.environ.get("RANK", "0") == "0":  # Importing and fetching take some seconds.
        note(f"Planning a draft for {options['teacher']}")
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
@flags_of(PruneOptions)
def prune(as_json: Json = False, **options: Any) -> None:
    """Cut a model down and repair it. The same command resumes."""
    report = distill.prune_model(**options)
    _print(report, "show_analysis" if options["analyse"] else "show_pruning", as_json)


@app.command(epilog=_examples("export distilgpt2 --match model.gguf --out draft.gguf"))
def export(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    out: Annotated[str, Option(metavar="FILE.gguf")],
    match: Annotated[str | None, Option(help="Take its vocabulary.", metavar="TARGET")] = None,
    quant: Annotated[str | None, Option(help="F16, Q8_0, Q4_0, Q4_K_M and others.")] = None,
    head_tokens: Annotated[str | None, Option(help="Draft only the commonest: 16k.")] = None,
    head_only: Annotated[bool, Option("--head-only", help="Only its multi-token head.")] = False,
    as_json: Json = False,
) -> None:
    """Write a model as a GGUF."""
    result = distill.export_gguf(
        model, out, match=match, quant=quant, head_tokens=head_tokens, head_only=head_only
    )
    _print(result, "show_export", as_json)


@app.command(epilog=_examples("check --target model.gguf --draft draft.gguf"))
def check(target: Model, draft: Model, as_json: Json = False) -> None:
    """Say whether llama.cpp accepts a draft for a target. Exits 1 if not."""
    result = distill.check_draft(target, draft)
    _print(result, "show_check", as_json)
    raise typer.Exit(0 if result["compatible"] else 1)


@app.command("eval", epilog=_examples("eval --target model.gguf --draft draft.gguf --draft self"))
@flags_of(EvalOptions)
def evaluate(draft_max: DraftMax = "auto", as_json: Json = False, **options: Any) -> None:
    """Race drafts against plain decoding."""
    _print(distill.evaluate(draft_max=_length(draft_max), **options), "show_report", as_json)


@app.command(epilog=_examples("chat --target model.gguf --draft draft.gguf Hello"))
@flags_of(ChatOptions)
def chat(
    prompt: Annotated[
        str | None, Argument(help="Without one, each line of input is a turn.")
    ] = None,
    draft_max: DraftMax = "auto",
    as_json: Json = False,
    **options: Any,
) -> None:
    """Talk to a model, and see how fast it answers."""
    result = distill.chat(prompt=prompt, draft_max=_length(draft_max), quiet=as_json, **options)
    if as_json:
        print(json.dumps(result, indent=2))


@app.command(epilog=_examples("serve --target model.gguf --draft draft.gguf"))
@flags_of(ServeOptions)
def serve(
    draft_max: DraftMax = "auto",
    yes: Annotated[bool, Option("--yes", help="Let a lower limit delete answers.")] = False,
    **options: Any,
) -> None:
    """Serve a model with its draft, in OpenAI's protocol."""
    if yes:
        options["confirm"] = lambda _: True
    elif _on_a_terminal():
        options["confirm"] = partial(typer.confirm, err=True)
    distill.serve(draft_max=_length(draft_max), **options)


def _on_a_terminal() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def _length(draft_max: str) -> int | None:
    if draft_max != "auto" and not draft_max.isdecimal():
        raise DistillError(f"--draft-max is {draft_max}. Give a number, or auto.")
    return None if draft_max == "auto" else int(draft_max)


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
