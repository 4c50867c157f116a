"""The docs' commands parse, their flags exist, and their Python runs on tiny models."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import typer

from distill.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
CLI = typer.main.get_command(app)
OTHER_PROGRAMS = {
    "llama.cpp": "--chat-template --spec-type --spec-draft-p-min",
    "pip": "--only-binary --extra-index-url --force-reinstall --no-deps",
    "vLLM": "--max-logprobs --tensor-parallel-size",
    "torchrun": "--nproc-per-node --nnodes --rdzv-backend --rdzv-endpoint --rdzv-id",
    "Slurm": "--gpus-per-node --ntasks-per-node --exclusive --mem --time --requeue --parsable "
    "--nodes --dependency",
}
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def commands(page):
    """Yields each command's words, and whether it is whole. One in a sentence need not be."""
    for _, block in _BLOCK.findall(page):
        for line in re.findall(r"(?:^|-m |: |/)distill (.+)", block.replace("\\\n", ""), re.M):
            yield [word for word in shlex.split(line, comments=True) if word != "$@"], True
    for line in re.findall(r"`distill ((?!COMMAND)[^`]+)`", _BLOCK.sub("", page)):
        yield shlex.split(line), False


def flags_of(command):
    named = (param.opts + param.secondary_opts for param in command.params)
    return {"--help"}.union(*named)


def parse(words, whole):
    name, *rest = words
    if name in flags_of(CLI):
        return
    command = CLI.commands[name]
    assert set(filter(_FLAG.fullmatch, rest)) <= flags_of(command), words
    if whole and "--help" not in rest:
        command.make_context(name, rest)


def test_every_command_parses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config,) = (text for kind, text in _BLOCK.findall(PAGES["commands.md"]) if kind == "toml")
    Path("slow.toml").write_text(config)
    examples = "\n".join(command.epilog or "" for command in (CLI, *CLI.commands.values()))
    found = [own for page in (*PAGES.values(), f"```\n{examples}\n```") for own in commands(page)]
    assert sum(whole for _, whole in found) > 40
    for words, whole in found:
        parse(words, whole)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("run --budget 1m", "teacher"),
        ("run --teacher m --draft d", "--draft"),
        ("eval --target m --limit few", "integer"),
        ("cut m", "cut"),
    ],
)
def test_a_wrong_command_would_be_caught(line, fault):
    (found,) = commands(f"```sh\ndistill {line}\n```")
    with pytest.raises(Exception, match=fault):
        parse(*found)


@pytest.mark.parametrize("name", sorted(PAGES))
def test_every_flag_exists(name):
    known = set().union(*map(flags_of, (CLI, *CLI.commands.values())))
    known |= set(" ".join(OTHER_PROGRAMS.values()).split())
    for script in re.findall(r"(benchmarks|examples)[./](\w+)", PAGES[name]):
        if (source := ROOT.joinpath(*script).with_suffix(".py")).exists():
            known |= set(re.findall(r'add_argument\(\s*"(--[\w-]+)', source.read_text()))
    assert set(_FLAG.findall(PAGES[name])) - known == set()


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{name}-{number}")
        for name, page in sorted(PAGES.items())
        for number, (language, code) in enumerate(_BLOCK.findall(page))
        if language == "python"
    ],
)
def test_the_python_runs(code, folder_of, gguf_of, tmp_path, monkeypatch):
    """Files and folders here stand for the models that it names."""
    monkeypatch.chdir(tmp_path)
    small = {"num_hidden_layers": 2}
    for name, options in {"model": {}, "target": {}, "draft": small}.items():
        shutil.copy(gguf_of(**options), f"{name}.gguf")
    shutil.copytree(folder_of(), "smollm2-360m")
    shutil.copytree(folder_of(**small), "smollm2-135m")
    model = transformers.AutoModelForCausalLM.from_pretrained("smollm2-360m").train()
    tokens = torch.arange(5, 25)
    readers_own = {
        "transformers": transformers,
        "model": model,
        "tokenizer": transformers.AutoTokenizer.from_pretrained("smollm2-360m"),
        "optimiser": torch.optim.SGD(model.parameters()),
        "arguments": transformers.TrainingArguments("out", max_steps=2, use_cpu=True),
        "rows": [{"input_ids": tokens, "labels": tokens}],
        "batches": [{"input_ids": tokens[None], "labels": tokens[None]}],
    }
    code = code.replace(", ...,", ", train_dataset=rows,").replace('"30m"', '"5s"')
    code = code.replace("temperature=0.7)", "temperature=0.7, limit=2)")
    exec(code, readers_own)
