"""The docs' commands parse, their flags exist, and their Python runs on tiny models."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import typer

from benchmarks.servers import serving
from distill.cli import app

ROOT = Path(__file__).parents[1]
PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: path.read_text() for path in PATHS}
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


def anchors(page):
    headings = re.findall(r"^#+ (.+)", _BLOCK.sub("", page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "CHANGELOG.md", *PATHS], ids=lambda path: path.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _BLOCK.sub("", page.read_text()))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target.read_text())), (
            name + anchor
        )


@pytest.mark.parametrize(
    ("name", "results"),
    [
        ("tutorial-faster.md", ["runs/shop/report.html"]),
        ("tutorial-prune.md", ["layers.svg", "pruned/prune.html"]),
    ],
)
def test_a_tutorial_runs(name, results, command, folder_of, tmp_path, monkeypatch):
    """A tiny model stands for the real one, and only the sizes of the jobs are changed."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder_of(), "smollm2-360m")
    shutil.copytree(ROOT / "examples", "examples")
    page = PAGES[name].replace("10m", "5s").replace("--layers 26", "--layers 3")
    for words, whole in commands(page.replace("--limit 6", "--limit 2")):
        if words[0] == "serve":
            with serving([sys.executable, "-m", "distill", *words]) as url:
                (curl,) = (text for _, text in _BLOCK.findall(page) if text.startswith("curl"))
                line = curl.replace("http://127.0.0.1:8000", url)
                reply = json.loads(subprocess.check_output(line, shell=True))
            assert reply["model"] == "shop" and "draft_n_accepted" in reply["timings"]
        elif whole:
            code, _, said = command(*words)
            assert code == 0, (words, said)
    stages = re.findall(r"^\| (?:generate|prune|train|export|eval) \|.*`(.+)` \|$", page, re.M)
    for made in [*results, *(f"runs/quarter/{result}" for result in stages)]:
        assert Path(made).exists(), made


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
    Path("runs/mine").mkdir(parents=True)
    models = {"model": {}, "target": {}, "draft": small, "runs/mine/draft": small}
    for name, options in models.items():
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
