"""Every registered method goes through every command, and so does one that only a test adds."""

import inspect
import json
import re
from pathlib import Path

import pytest

import distill
from distill.formats.gguf_file import GGUFFile
from distill.formats.plan import OFF_THE_SHELF
from distill.methods import METHODS, heads
from tests.methods.toy import Toy


@pytest.fixture
def with_toy(monkeypatch):
    monkeypatch.setitem(METHODS, Toy.name, Toy())


@pytest.mark.parametrize("name", [*METHODS, Toy.name])
def test_a_method_is_planned_run_exported_and_decoded(
    with_toy, folder_of, gguf_of, tmp_path, few_prompts, command, name
):
    target, out = gguf_of(), tmp_path / "run"
    options = {"method": name, "tokens": "3k", "prompts": few_prompts}
    if METHODS[name].conflict(student=False, size=False, quant=None):
        options["student"] = folder_of(num_hidden_layers=2)
    kind = "eagle3" if name == "tune" else name
    if kind != name:
        distill.run(target, method=kind, tokens="1k", out=tmp_path / "start", until="train")
        options["student"] = tmp_path / "start/student"
    plan = distill.plan_run(target, **options)
    starts = {OFF_THE_SHELF} if METHODS[name].improves else set()
    assert {row["method"] for row in plan["candidates"]} == {name, *starts} and plan["fits"]

    flags = [f"--{key}={value}" for key, value in options.items()]
    code, shown, _ = command("run", "--teacher", target, "--out", out, *flags)
    assert code == 0 and f"{name}, from" in shown
    report = json.loads((out / "report.json").read_text())
    own, run = report["drafts"][0], report["run"]
    assert run["student"] == plan["student"] and len(run["stages"]["export"]["tried"]) > 1
    assert len({point["kl"] for point in run["stages"]["train"]["curve"]}) > 1
    assert own["kind"] == (METHODS[kind].family.name if kind in heads() else "model")
    stock = distill.check_draft(target, out / "draft.gguf")["compatible"]
    assert stock == ("llama-server" in own["commands"]) == ("can't load" not in shown)

    distill.export_gguf(out / "student", exported := tmp_path / "again.gguf", quant="Q4_0")
    assert GGUFFile(exported).tensors.keys() == GGUFFile(out / "draft.gguf").tensors.keys()
    asked = {"prompt": "Tell me of", "temperature": 0, "max_tokens": 24}
    expected = distill.Llama(target, verbose=False)(**asked)["choices"]
    for draft in (out / "draft.gguf", out / "student", exported):
        llama = distill.Llama(target, draft_model=draft, draft_max=2, verbose=False)
        assert llama(**asked)["choices"] == expected and llama.speculation.model_steps > 5


def test_auto_weighs_a_new_method(with_toy, gguf_of):
    plan = distill.plan_run(gguf_of(), gpus="H100")
    assert plan["method"] == "toy"
    weighed = {row["method"] for row in plan["candidates"]}
    assert weighed == set(METHODS) - {"align", "tune", "medusa"}


def test_an_unknown_kind_of_head_is_an_error(gguf_of, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(METHODS, Toy.name, Toy())
        distill.run(gguf_of(), method="toy", tokens="1k", out=tmp_path / "run", until="export")
    for head in (tmp_path / "run/student", tmp_path / "run/draft.gguf"):
        for use in (
            lambda head: distill.Llama(gguf_of(), draft_model=head, verbose=False),
            lambda head: distill.evaluate(gguf_of(), [head]),
            lambda head: distill.check_draft(gguf_of(), head),
            lambda head: distill.export_gguf(head, tmp_path / "out.gguf"),
        ):
            with pytest.raises(distill.DistillError, match="unknown kind, 'toy'"):
                use(head)


def test_no_code_outside_a_methods_folder_names_it():
    """The second stage is also called prune, and llama.cpp has an architecture called eagle3."""
    source = Path(distill.__file__).parent
    files = [path for folder in ("", "eval", "export") for path in (source / folder).rglob("*.py")]
    naming = {
        str(path.relative_to(source))
        for path in files
        for name in set(METHODS) - {"prune"}
        if Path(inspect.getfile(type(METHODS[name]))).parent not in path.parents
        and re.search(f'"{name}"', path.read_text())
    }
    assert naming == {"llamacpp/model.py"}
