"""Input beyond a stated limit is refused in little memory, and users' text stays text."""

import gzip
import json
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import SecurityError

import distill
from distill.eval.report.card import write_card
from distill.formats.report import Report
from distill.llamacpp import Model
from distill.llamacpp.vocabulary.matching import Vocabulary, mismatches, source_rows
from distill.models.weights import Weights, licence_of
from distill.templates.sandbox import Sandbox
from distill.templates.template import Template
from distill.util.units import parse_count, parse_duration, parse_size
from tests import odd

CAPPED = """
import resource, sys, psutil, distill
from pathlib import Path
from distill.data.prompts import read_prompts
from distill.models.weights import Weights
room = psutil.Process().memory_info().data + (300 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (room, room))
for path in map(Path, sys.argv[1:]):
    try:
        (Weights if path.stem.startswith("model") else read_prompts)(path)
    except distill.DistillError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's data")
def test_refusals_under_a_memory_cap(folder_of, tmp_path):
    gigabyte = gzip.compress(b"a" * (1 << 20)) * 1024
    key = struct.pack("<4sIQQQ1s", b"GGUF", 3, 0, 1, 1, b"k")
    files = {
        "line.txt.gz": gigabyte,
        "row.json.gz": gzip.compress(b'[{"prompt": "') + gigabyte,
        "cell.csv.gz": gzip.compress(b'prompt\n"') + gzip.compress(b"a" * 99_999 + b"\n") * 9999,
        "deep.jsonl": b'{"a":' * 65 + b"1" + b"}" * 65,
        "deeper.json": b"[" * 1_000_000,
        "model-keys.gguf": struct.pack("<4sIQQ", b"GGUF", 3, 0, 1 << 29),
        "model-tensors.gguf": struct.pack("<4sIQQ", b"GGUF", 3, 1 << 29, 0),
        "model-array.gguf": key + struct.pack("<IIQ", 9, 0, 1 << 29),
        "model-string.gguf": key + struct.pack("<IQ", 8, 1 << 29),
    }
    for name, data in files.items():
        with (tmp_path / name).open("wb") as file:
            file.write(data)
            file.truncate(1 << 30 if name.endswith("gguf") else None)  # sparse
    config = json.loads((folder_of() / "config.json").read_text()) | {"num_hidden_layers": 10**9}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    paths = [str(tmp_path / name) for name in (*files, "model")]
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for path, line in zip(paths, done.stdout.splitlines(), strict=True):
        assert path in line and "the limit" in line


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__.jinja2 }}",
        "{% include 'config.json' %}",
        "{{ 'a' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(x) %}{{ f(x) }}{% endmacro %}{{ f(1) }}",
    ],
)
def test_a_chat_template_is_sandboxed(gguf_of, tmp_path, template):
    target = odd.rewritten(gguf_of(), tmp_path / "m", keys={"tokenizer.chat_template": template})
    with pytest.raises(distill.DistillError, match="chat template"):
        Template(Model(target)).render([{"role": "user", "content": "Hello"}])
    with pytest.raises(distill.DistillError, match="chat template"):
        distill.chat(target, prompt="Hello")


def test_a_macro_may_call_itself_but_stops_short_of_pythons_limit():
    macro = "{% macro f(n) %}{{ f(n - 1) if n else 'end' }}{% endmacro %}{{ f(n) }}"
    template = Sandbox().from_string(macro)
    with pytest.raises(SecurityError):
        template.render(n=10_000)
    assert template.render(n=64) == "end"


def test_the_model_card_names_the_target_its_licence_and_the_figures(gguf_of, tmp_path, pretrained):
    assert licence_of(Weights(pretrained("smollm2-135m"))) == "apache-2.0"
    name = tmp_path / "<img src=x>[a](b)|\x1b[2J.gguf"
    teacher = odd.rewritten(gguf_of(), name, keys={"general.license": "mit"})
    (prompts := tmp_path / "p.txt").write_text("One.\nTwo.")
    options = {"tokens": "1k", "quant": "Q8_0", "prompts": prompts, "out": tmp_path / "run"}
    report = distill.run(teacher, size="50%", **options)
    card = (tmp_path / "run/README.md").read_text()
    prose = card.partition("## Use")[0]
    assert 'license: "mit"' in card and f"{report['drafts'][0]['speedup']:.2f}x" in card
    assert r"\<img src=x\>\[a\](b)\|" in prose and "/<img" not in prose and "\x1b" not in card
    report["run"]["name"] = "smollm2-360m"
    write_card(tmp_path / "other.md", Report.model_validate(report), None, None)
    assert (
        'base_model: "HuggingFaceTB/SmolLM2-360M-Instruct"' in (tmp_path / "other.md").read_text()
    )


@given(st.integers(1, 9999), st.sampled_from(["", "k", "M", "b", " B"]), st.booleans())
def test_sizes_read_as_written(number, unit, halved):
    value = (number + halved / 2) * 1000 ** " kmb".index(unit[-1:].lower() or " ")
    text = f"{number}{'.5' * halved}{unit}"
    assert parse_size(text, 1) == parse_count(text) == round(value)


@given(st.text("0123456789.,-+ekmbsh% ٣", max_size=8) | st.text(max_size=4))
def test_any_text_is_a_positive_amount_or_a_refusal(text):
    for parse in (parse_count, parse_duration):
        try:
            assert 0 < parse(text) < 1e30
        except distill.DistillError as error:
            assert repr(text) in str(error)


@given(st.data())
def test_matching_gives_each_token_its_own_row_and_the_rule_sees_any_change(data):
    draft = [f"t{n}" for n in range(data.draw(st.integers(40, 60)))]
    target = data.draw(st.permutations(draft)) + [
        f"new{n}" for n in range(data.draw(st.integers(0, 200)))
    ]
    rows = source_rows(target, draft)
    assert [draft[row] for row in rows if row >= 0] == target[: len(draft)]
    problems = mismatches(*(Vocabulary("gpt2", tokens, None, None) for tokens in (target, draft)))
    assert (not problems) == (
        target[5 : len(draft)] == draft[5:] and len(target) <= len(draft) + 128
    )


def test_help_has_examples_and_loads_nothing_heavy():
    script = (
        "import atexit, sys; from distill.cli import main;"
        "atexit.register(lambda: print({'numpy', 'torch', 'llama_cpp'} & {*sys.modules})); main()"
    )
    shown = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert "distill run --teacher" in shown.stdout and shown.stdout.endswith("set()\n")


def test_a_missing_extra_is_named(gguf_of, tmp_path, monkeypatch, command):
    monkeypatch.setattr("distill.util.errors.find_spec", lambda name: None)
    (parquet := tmp_path / "a.parquet").write_bytes(b"PAR1")
    for extra, arguments in {
        "train": ["run", "--teacher", gguf_of(), "--size", "50%", "--out", tmp_path / "run"],
        "serve": ["serve", "--target", gguf_of()],
        "data": ["eval", "--target", gguf_of(), "--draft", "lookup", "--prompts", parquet],
    }.items():
        code, _, said = command(*arguments)
        assert code == 2 and f"draftsmith[{extra}]" in said
