"""Every shape, in every container and however it was saved, gives the same prompts."""

import csv
import gzip
import io
import json
import re
import tempfile
import tracemalloc
from contextlib import redirect_stderr
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill import DistillError
from distill.data.prompts import Prompt, built_in_prompts, read_prompts
from distill.data.split import Data
from distill.util.files import digest

TEXTS = ["Où est la gare; “là”, ou ici?", 'Say "yes", twice']
ANSWER = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
SHAPES = {
    "messages": lambda t: {"messages": [{"role": "user", "content": t}, ANSWER]},
    "parts": lambda t: {"messages": [{"role": "user", "content": [{"type": "text", "text": t}]}]},
    "log": lambda t: {"url": "/v1", "body": {"messages": [{"role": "user", "content": t}]}},
    "sharegpt": lambda t: {
        "conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": "Là"}]
    },
    "alpaca": lambda t: {"instruction": t, "input": "", "output": "Là"},
    "spec-bench": lambda t: {"turns": [t, "And then?"], "category": "all"},
    "completion": lambda t: {"prompt": t, "completion": "Là"},
    "question": lambda t: {"Question": t, "id": 7},
    "text": lambda t: {"TEXT": t},
    "lmsys": lambda t: {"conversation": [{"role": "user", "content": t}]},
    "arena-hard": lambda t: {"turns": [{"content": t}]},
    "trl": lambda t: {"prompt": [{"role": "user", "content": t}]},
}


def asked(*texts):
    return [Prompt([{"role": "user", "content": text}]) for text in texts]


def as_table(rows, delimiter=",", cell=json.dumps):
    writer = csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([v if isinstance(v, str) else cell(v) for v in row.values()] for row in rows)
    return out.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CONTAINERS = {
    "a.jsonl": as_lines,
    "no-suffix": as_lines,
    "lines.txt": as_lines,
    "jq.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "columns.json": lambda rows: json.dumps(
        {key: {n: row[key] for n, row in enumerate(rows)} for key in rows[0]}
    ),
    "a.json": lambda rows: json.dumps(rows, ensure_ascii=False, indent=1),
    "a.csv": as_table,
    "a.TSV": lambda rows: as_table(rows, "\t"),
    "semicolons.csv": lambda rows: as_table(rows, ";"),
    "pandas.csv": lambda rows: as_table(rows, cell=repr),
    "titled.csv": lambda rows: "Prompts, for March\n\n" + as_table(rows),
    "titled-text.csv": lambda rows: "Text\n" + as_table([row | {"n": 1} for row in rows]),
    "a.txt": lambda rows: "\n".join(TEXTS),
}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.encode("cp1252"),
    "blank rows": lambda text: text.replace("\n", "\n\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_form_gives_the_same_prompts(tmp_path, shape):
    rows = list(map(SHAPES[shape], TEXTS))
    for name, write in CONTAINERS.items():
        for saving, save in SAVINGS.items():
            (path := tmp_path / (name + ".gz" * (saving == "gzip"))).write_bytes(save(write(rows)))
            assert read_prompts(path) == asked(*TEXTS), (name, saving)
    datasets.Dataset.from_list(rows).to_parquet(path := tmp_path / "a[1].parquet")
    assert read_prompts(path) == asked(*TEXTS)


def test_a_folder_of_documents(tmp_path, capsys):
    (tmp_path / "deeper").mkdir()
    (tmp_path / "a.md").write_text("# One\n\nTwo\n")
    (tmp_path / "deeper/b.jsonl").write_text('{"prompt": "Three"}')
    (tmp_path / ".hidden").write_text("No")
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\0\0")
    assert read_prompts(tmp_path) == asked("# One\n\nTwo", "Three")
    assert "Skipped 1 files that are not text" in capsys.readouterr().err
    (tmp_path / "a.md").write_text(long := "\n\n".join(f"{n} " * 99 for n in range(100)))
    passages = [p.messages[0]["content"] for p in read_prompts(tmp_path)[:-1]]
    assert "\n\n".join(passages) == long and max(map(len, passages)) < 2500


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_hub_data_set(tmp_path, monkeypatch, name):
    """The library reads a folder as it does a repository."""
    for split, text in zip(("train", "test"), TEXTS, strict=True):
        content = text if name == "a.txt" else CONTAINERS[name]([{"prompt": text}])
        (tmp_path / name).with_stem(split).write_text(content)
    load, folders = datasets.load_dataset, {"owner/name": str(tmp_path), "a/b": str(tmp_path / "x")}
    (tmp_path / "x").mkdir()
    monkeypatch.setattr(datasets, "load_dataset", lambda n, *a, **o: load(folders[n], *a, **o))
    assert read_prompts("owner/name") + read_prompts("owner/name::test") == asked(*TEXTS)
    with pytest.raises(DistillError, match="a/b can't be read"):
        read_prompts("a/b")
    with pytest.raises(DistillError, match="no file at"):
        read_prompts("data/typo.jsonl")


@given(
    texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=2, max_size=5),
    array=st.booleans(),
    data=st.data(),
)
def test_json_cut_anywhere_gives_its_whole_rows(texts, array, data):
    rows = [json.dumps({"prompt": text, "ok": False, "n": -1.5e3}) for text in texts]
    whole = f"[{', '.join(rows)}]" if array else "\n".join(rows)
    end = data.draw(st.integers(len(rows[0]) + 1, len(whole)))
    count = sum(array + len((", " if array else "\n").join(rows[: n + 1])) <= end for n in range(5))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.json")).write_text(whole[:end])
        assert read_prompts(path) == asked(*texts[:count])


@given(
    texts=st.lists(st.text(' ab,;"\t\n|é\u2028').filter(str.strip), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
)
def test_a_table_keeps_any_text(texts, delimiter):
    rows = [{"id": "1", "prompt": text} for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.csv")).write_bytes(as_table(rows, delimiter).encode())
        assert read_prompts(path) == asked(*texts)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.jsonl", '"a"\n{"id": 1}\n{"id": 2}', "2 with no prompt, first at .*, line 2"),
        ("a.jsonl", '"a"\n{"prompt": " "}', "1 blank, first at .*, line 2"),
        ("a.jsonl", '"a"\n\n{"pro', "1 cut short, first at .*, line 3"),
        ("a.csv", 'prompt,id\na,1\n"b, and', "1 cut short, first at .*, line 3"),
        ("a.csv", "prompt,id\na,1\nb an", "1 cut short, first at .*, line 3"),
    ],
)
def test_nothing_is_dropped_silently(tmp_path, capsys, name, text, said):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == asked("a")
    assert re.search(f"Read 1 prompts .* Skipped {said}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"id": 1, "q": "a"}', "line 1 has no prompt.*id, q"),
        ("a.jsonl", b'"a"\n{"pro\n{"prompt": "b"}', "line 2 is not valid"),
        ("a.json", b'[\n"a",\n{"pro" 1},\n"b"]', "line 3 is not valid"),
        ("a.jsonl", b'"a"\n{"prompt": "b",}\n', "line 2 is not valid"),
        ("a.jsonl", b"\n", "no prompts"),
        ("a.csv", b"", "no prompts"),
        ("a.jsonl", b'{"prompt": [1]}', r"its prompt is \[1\]"),
        ("a.csv", b'prompt,id\na,0\n"b,1\nc,2\nd,3', "line 3 opens a quote"),
        ("a.tsv", b'id\tprompt\n1\t"a\n2\tb\n3\ta 5" nail\n4\tc\n', "line 2 opens a quote"),
        ("a.csv", b"id;query\n1;audio, text, video\n2;a, b, c\n", "line 1 has the columns"),
        ("a.csv", b'id,query\n1,"See\n| id | text |\n| 1 | a |"\n', "line 1 has the columns"),
        ("a.txt", "é\n".encode() * 9999 + b"\xe9\n", "not all UTF-8"),
        ("a.json", b"[" + '"é",\n'.encode() * 9999 + b'"\xe9"]', "not all UTF-8"),
        ("a.csv", b"id;query\n1;a", "line 1 has the columns: id, query"),
        ("a.csv", b"text,Text\na,b", "line 1 has the columns: text, text"),
        ("a.csv", b"id,text\n1,a, b\n", "line 2 has 3 cells, and the columns are: id, text"),
        ("a.xlsx", b"PK\3\4\0\0", "is not text"),
        ("a.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "cut short or damaged"),
        ("a.parquet", b"PAR1 cut", "can't be read"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DistillError, match=f"{name}.*{message}"):
        read_prompts(tmp_path / name)


def test_measured_prompts_stay_out_of_training_in_any_guise(tmp_path):
    def chat(*turns):
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    rows = [
        chat(("user", "Name a river.")),
        chat(("user", " name a  RIVER.\n")),
        chat(("system", "Be brief."), ("user", "Name a river.")),
        chat(("user", "Name a river."), ("assistant", "The Po."), ("user", "Another.")),
        chat(("user", "Name a lake.")),
    ]
    (path := tmp_path / "a.jsonl").write_text(as_lines(rows))
    data = Data([path], asked("Name a river."))
    assert list(data.training) == asked("Name a lake.")
    assert data.fingerprint == digest([row["messages"] for row in rows[1:]])  # as runs store it


def test_data_stays_on_disk(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([f"{n} {'x' * 4000}" for n in range(2000)]))
    tracemalloc.start()
    data = Data([path], held_out_rows=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(data.training), len(data.held_out)) == (1976, 24)
    assert peak < path.stat().st_size / 4


def test_the_first_built_in_prompts_cover_every_category():
    prompts = built_in_prompts()
    assert {p.category for p in prompts[:6]} == {p.category for p in prompts}


def test_the_built_in_prompts_share_no_passage_with_what_is_tuned_or_trained_on():
    def phrases(text):
        words = re.findall(r"\w+", text.casefold())
        return {tuple(words[n : n + 6]) for n in range(len(words) - 5)}

    root = Path(__file__).parents[2]
    others = ["benchmarks/tuning.jsonl", "eval/audition.toml", "distill/generate/seeds.toml"]
    others += ["distill/data/passages.toml", "distill/decode/self_draft.py", "eval/measure.py"]
    used = phrases(" ".join((root / name).read_text() for name in others))
    for prompt in built_in_prompts():
        assert not phrases(prompt.messages[0]["content"]) & used


def said(*turns):
    return [{"role": role, "content": text} for role, text in turns]


PICTURE = {"type": "image_url", "image_url": {"url": "a.png"}}
PARTS = [{"type": "text", "text": "Sum up"}, PICTURE, {"type": "text", "text": "Briefly"}]
BRIEF = said(("system", "Be brief"), ("user", "Sum up"))


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"instruction": "Sum up", "context": "The Po"}, said(("user", "Sum up\n\nThe Po"))),
        ({"question": "Which?", "context": ["A", "B"]}, said(("user", "Which?\n\nA\n\nB"))),
        ({"instruction": "Double a", "input": "a"}, said(("user", "Double a\n\na"))),
        ({"instruction": "Sum up", "input": float("nan")}, said(("user", "Sum up"))),
        ({"instruction": "Say", "input": "Po", "prompt": "Say: Po"}, said(("user", "Say: Po"))),
        ({"messages": said(("user", PARTS))}, said(("user", "Sum up\nBriefly"))),
        ({"system": "Be brief", "messages": BRIEF[1:]}, BRIEF),
        ({"system": "Be brief", "messages": BRIEF}, BRIEF),
        ({"body": {"system": [{"text": "Be brief"}], "messages": BRIEF[1:]}}, BRIEF),
        ({"messages": said((" User ", "Sum up")), "category": " all "}, BRIEF[1:]),
        ({"system_prompt": "Be brief", "question": "Sum up"}, BRIEF),
        ({"prompt": {"text": "Sum up", "role": "prompter", "replies": []}}, BRIEF[1:]),
    ],
)
def test_a_prompt_keeps_all_its_parts(tmp_path, row, messages):
    for name, text in {"a.jsonl": json.dumps(row), "a.json": json.dumps([row])}.items():
        (tmp_path / name).write_text(text)
        assert read_prompts(tmp_path / name) == [Prompt(messages)]


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.json", '[\n"a",\n"b",\n]\n', ["a", "b"]),
        ("a.jsonl", '{"text": "a"}{"text": "b"}', ["a", "b"]),
        ("prompts", "[Urgent] a\nb\n", ["[Urgent] a", "b"]),
        ("a.txt", '{"a": 1}\nb\n', ['{"a": 1}', "b"]),
        ("a.tsv", 'id\tprompt\n1\t"Hi" he said\n2\tb\n', ['"Hi" he said', "b"]),
        ("a.csv", "prompt\naudio, text, video\nb\n", ["audio, text, video", "b"]),
    ],
)
def test_typed_text_is_not_taken_for_markup(tmp_path, name, text, prompts):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == asked(*prompts)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Почему лёд скользкий?\nНазови самую длинную реку."),  # noqa: RUF001
        ("cp932", "氷はなぜ滑るのですか。\n①番長い川を教えてください。"),
        ("gbk", "冰为什么是滑的。\n请说出世界上最长的河流。"),
        ("cp950", "冰為什麼是滑的。\n請說出世界上最長的河流。"),
        ("cp949", "얼음은 왜 미끄러운가요?\n가장 긴 강을 알려 주세요."),
        ("cp1250", "Dlaczego lód jest śliski?\nPodaj najdłuższą rzekę świata."),
        ("cp1254", "Teşekkür ederim.\nŞimdi başka bir sorum olacağı için yazdım."),  # noqa: RUF001
        ("cp874", "ทำไมน้ำแข็งจึงลื่น\nแม่น้ำสายใดยาวที่สุด"),
        ("cp1252", "It’s “fine” – for £5"),  # noqa: RUF001
        ("cp1252", "Café"),
        ("cp1252", "Größe in €?"),
        ("cp1252", "ASCII\n" * 9999 + "¿Qué año?"),
        ("utf-8", "é"),
    ],
    ids=lambda value: value[:9],
)
def test_a_windows_code_page_is_read_rightly(tmp_path, encoding, text):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_prompts(path) == asked(*text.split("\n"))


def test_an_unrelated_file_does_not_stop_a_folder(tmp_path, capsys):
    files = {"a.txt": '{"prompt": "a"}', "sales.csv": "day,sum\n1,2", "ts.json": "{\n// no\n}"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path) == asked("a")
    assert re.search("Skipped 2 files .*sales.csv", capsys.readouterr().err)


PIECES = [
    *("Name a river", "prompt", "Text", "audio, text, and video", "id;prompt", "id,text,label"),
    *("| id | text |\n|---|---|", "run(model, prompt, seed)", 'a 5" nail', '"Hello', "a\tb"),
    *("[Urgent]", '{"prompt": 1}', "SELECT id, text FROM posts;", "\n", ", ", " ", "é"),
]


@given(
    texts=st.lists(st.lists(st.sampled_from(PIECES), min_size=1).map("".join), max_size=6),
    columns=st.sampled_from([["prompt"], ["id", "prompt"], ["prompt", "id", "note"]]),
    delimiter=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "Questions for March\n"]),
    name=st.sampled_from(["a.csv", "a.json", "a.jsonl"]),
)
def test_every_row_is_used_or_counted(texts, columns, delimiter, title, name):
    rows = [{c: text if c == "prompt" else "1" for c in columns} for text in ["First", *texts]]
    title *= name == "a.csv"
    content = title + as_table(rows, delimiter) if name == "a.csv" else CONTAINERS[name](rows)
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()) as notes:
        (path := Path(folder, name)).write_text(content)
        used = [prompt.messages[0]["content"] for prompt in read_prompts(path)]
    counted = sum(map(int, re.findall(r"Skipped (\d+)", notes.getvalue())))
    lone = name == "a.csv" and len(columns) == 1
    wanted = [t for t in texts if t.strip() and not (lone and t.strip() == "prompt")]
    empty_rows = sum(not text.strip() for text in texts) * lone
    assert used == ["First", *wanted]
    assert len(used) + counted + empty_rows == len(rows) + bool(title)
