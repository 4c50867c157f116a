"""Records what a release stores and offers. It uses only public names, so any release runs it.

Run it from a checkout of that release, and never rewrite what an earlier one recorded.

Usage: PYTHONPATH=. python record.py MODELS FOLDER

MODELS holds `teacher/`, `teacher.gguf`, `small.gguf` and `prompts.txt`, as every archive does.
"""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import typer

import distill
import distill.cli

COMMON = {"tokens": "1k", "prompts": "prompts.txt", "threads": 2}
OPTIONS = {
    "prune": {"teacher": "teacher", "size": "60%"},
    "align": {"teacher": "teacher.gguf", "method": "align", "student": "small.gguf"},
    "eagle3": {"teacher": "teacher.gguf", "method": "eagle3", "quant": "Q8_0"},
    "medusa": {"teacher": "teacher.gguf", "method": "medusa"},
}
# At "checkpoint" the run is interrupted in the middle of training.
STOPS = {
    "prune": ("generate", "prune", "checkpoint", "train", "export", "eval"),
    "align": ("checkpoint", "eval"),
    "eagle3": ("eval",),
    "medusa": ("checkpoint", "eval"),
}
_KEYED_BY_DATA = ("by_category", "types", "top_logprobs")


def write_runs(methods):
    """Copies each run at each of its stops, into folders named like `prune-generate`."""
    checkpoints_left = 0

    def interrupt(event, arguments):
        nonlocal checkpoints_left
        if event == "os.rename" and str(arguments[1]).endswith("checkpoint.safetensors"):
            checkpoints_left -= 1
            if checkpoints_left == 0:
                raise KeyboardInterrupt

    sys.addaudithook(interrupt)
    for method in methods:
        for stop in STOPS[method]:
            checkpoints_left = 3 if stop == "checkpoint" else 0
            until = "train" if stop == "checkpoint" else stop
            with suppress(KeyboardInterrupt):
                distill.run(**OPTIONS[method], **COMMON, out=method, until=until)
            shutil.copytree(method, f"{method}-{stop}")
        shutil.rmtree(method)


def interface():
    """Lists the public interface, one fact a line. It writes files beside the models."""
    return sorted({*_names(), *_flags(), *_results(), *_server()})


def _names():
    llama = distill.Llama("teacher.gguf", verbose=False)
    for name in (*distill.__all__, "CoTrainer", "DraftCallback"):
        yield f"name {name}"
        yield from _arguments(name, getattr(distill, name))
    for name, kind in {
        **{name: getattr(distill, name) for name in ("Llama", "GGUFDraft", "CoTrainer")},
        "speculation": type(llama.speculation),
    }.items():
        for member, value in inspect.getmembers(kind):
            if not member.startswith("_"):
                yield f"name {name}.{member}"
            if not member.startswith("_") and inspect.isfunction(value):
                yield from _arguments(f"{name}.{member}", value)
    for name, made in (("Llama", llama), ("GGUFDraft", distill.GGUFDraft("small.gguf"))):
        yield from (f"name {name}().{key}" for key in vars(made) if not key.startswith("_"))


def _arguments(name, function):
    with suppress(ValueError):  # An exception has no signature.
        for place, argument in enumerate(inspect.signature(function).parameters.values()):
            where = place if argument.kind == argument.POSITIONAL_OR_KEYWORD else argument.kind.name
            default = "required" if argument.default is argument.empty else repr(argument.default)
            yield f"argument {name}({argument.name}) {where} {default}"


def _flags():
    for name, command in typer.main.get_command(distill.cli.app).commands.items():
        for flag in command.params:
            for spelling in flag.opts:
                yield f"flag {name} {spelling} {flag.default!r} {flag.envvar}"


def _results():
    short = {"prompts": "prompts.txt", "max_tokens": 8}
    results = {
        "run": distill.run(**OPTIONS["prune"], **COMMON, out="new"),
        "run further": distill.run(**OPTIONS["prune"], **COMMON | {"tokens": "2k"}, out="new"),
        "run until": distill.run(**OPTIONS["align"], **COMMON, out="begun", until="generate"),
        "plan": distill.plan_run("teacher"),
        "prune": distill.prune_model("teacher", "cut", layers=2, tokens="1k"),
        "export": distill.export_gguf("cut", "cut.gguf"),
        "check": distill.check_draft("teacher.gguf", "cut.gguf"),
        "eval": distill.evaluate("teacher.gguf", ["small.gguf"], draft_max=2, **short),
        "chat": distill.chat("teacher.gguf", "small.gguf", "Hello", max_tokens=4, quiet=True),
    }
    for name, result in results.items():
        yield from _keys(f"key {name} ", json.loads(json.dumps(result)))


def _server():
    command = [sys.executable, "-m", "distill", "serve", "--target", "teacher.gguf", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            url = next(filter(None, said))[0]

            def ask(route, body=None):
                data = body and json.dumps(body | {"max_tokens": 2}).encode()
                request = Request(url + route, data, {"Content-Type": "application/json"})
                return json.load(build_opener(ProxyHandler({})).open(request))

            spec = ask("/openapi.json")
            for route, verbs in spec["paths"].items():
                yield from (f"route {verb} {route}" for verb in verbs)
            for name in ("Completion", "Chat"):
                fields = spec["components"]["schemas"][name]["properties"]
                yield from (f"field {name} {key} {x.get('default')}" for key, x in fields.items())
            for route, body in {
                "/health": None,
                "/v1/models": None,
                "/v1/completions": {"prompt": "Hello"},
                "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
            }.items():
                yield from _keys(f"key {route} ", ask(route, body))
        finally:
            server.terminate()


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path.endswith(_KEYED_BY_DATA) else key}"
            yield inner
            yield from _keys(inner, item)


def _anonymous(entry):
    entry.uname, entry.gname, entry.mtime = "", "", 0
    return entry


def main(models, folder):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["DISTILL_CACHE"] = str(Path(scratch, "cache"))
        shutil.copytree(models, "runs")
        with chdir("runs"):
            # The releases before co-training had fewer methods, and promised only their files.
            whole = hasattr(distill, "CoTrainer")
            write_runs(STOPS if whole else ["prune", "align"])
        with tarfile.open(folder / "runs.tar.xz", "w:xz", preset=9) as archive:
            archive.add("runs", ".", filter=_anonymous)
            if Path("cache/choices").exists():
                archive.add("cache/choices", "choices", filter=_anonymous)
        if whole:
            with chdir("runs"):
                (folder / "interface.txt").write_text("\n".join(interface()) + "\n")


if __name__ == "__main__":
    main(*(Path(word).absolute() for word in sys.argv[1:]))
