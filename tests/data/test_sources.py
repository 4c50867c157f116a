"""Files and folders that other programs wrote give their prompts, or are refused."""

import json
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill import DistillError
from distill.data.prompts import Prompt, read_prompts, stream_prompts
from distill.data.reading.rows import LONGEST_ROW
from distill.llamacpp import Model
from distill.templates.template import Template
from tests.data.test_prompts import as_lines, as_table, asked, said

CHAT = said(("user", "A river?"), ("assistant", "The Po."), ("user", "Another?"))


def read(folder, text, name="a.json"):
    (folder / name).write_text(text)
    return read_prompts(folder / name)


@pytest.mark.parametrize(
    "history",
    [
        [("A river?", "The Po.")],
        '[["A river?", "The Po."]]',
        [{"bot": "The Po.", "user": "A river?"}],
        CHAT[:2],
    ],
)
def test_history_goes_before_the_prompt(tmp_path, history):
    rows = [{"instruction": "Another?", "system": "Be brief", "history": history}]
    files = {"a.jsonl": as_lines(rows), "a.csv": as_table(rows, cell=repr)}
    for name, text in files.items():
        assert read(tmp_path, text, name) == [Prompt(said(("system", "Be brief")) + CHAT)]


# Each is a name, its parent, a role and a text. The last is on a branch that was left.
TREE = [
    ("a", None, "user", "A river?"),
    ("b", "a", "assistant", "The Nile."),
    ("c", "a", "assistant", "The Po."),
    ("d", "c", "user", "Another?"),
    ("e", "d", "assistant", "The Tay."),
    ("f", "c", "user", "A lake?"),
]


def chatgpt():
    def node(parent, role, text, **more):
        content = {"content_type": "multimodal_text", "parts": [{"asset_pointer": "a"}, text]}
        return {"parent": parent, "message": {"author": {"role": role}, "content": content} | more}

    nodes = {name: node(parent or "hidden", role, text) for name, parent, role, text in TREE}
    nodes |= {"root": {"parent": None, "message": None}, "hidden": node("root", "system", "")}
    nodes["search"] = node("a", "assistant", "search('river')", recipient="web")
    nodes["found"] = node("search", "tool", "Ten rivers")
    nodes["c"]["parent"] = "found"
    return {"title": "Rivers", "mapping": nodes, "current_node": "e"}


def open_webui():
    thought = '<details type="reasoning" done="true">\nHm.\n</details>\n'
    nodes = {
        name: {"parentId": parent, "role": role, "content": thought * (name == "c") + text}
        for name, parent, role, text in TREE
    }
    return {"id": "1", "chat": {"params": {}, "history": {"messages": nodes, "currentId": "e"}}}


def claude():
    messages = [
        {"uuid": name, "parent_message_uuid": parent or "0", "text": "", "attachments": []}
        | {"sender": role.replace("user", "human")}
        | {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}]}
        for name, parent, role, text in TREE
    ]
    return {"name": "Rivers", "chat_messages": messages, "current_leaf_message_uuid": "e"}


@pytest.mark.parametrize("export", [chatgpt, open_webui, claude])
def test_an_export_gives_the_branch_that_was_left_open(tmp_path, export):
    assert read(tmp_path, json.dumps([export()] * 2), "conversations.json") == [Prompt(CHAT)] * 2
    (tmp_path / "chat.html").write_text("<html>A river?</html>")
    assert read_prompts(tmp_path) == [Prompt(CHAT)] * 2


def test_an_attachment_is_part_of_its_question(tmp_path):
    message = {"sender": "human", "text": "Sum up", "attachments": [{"extracted_content": "Po"}]}
    assert read(tmp_path, json.dumps([{"chat_messages": [message]}])) == asked("Po\n\nSum up")


def test_a_tree_with_a_loop_ends(tmp_path):
    export = chatgpt()
    export["mapping"]["root"]["parent"] = "e"
    assert read(tmp_path, json.dumps([export])) == [Prompt(CHAT)]


def test_a_batch_file_gives_each_body_as_its_route_would_take_it(tmp_path, gguf_of):
    bodies = {
        "chat/completions": {"messages": CHAT},
        "responses": {"instructions": "Be brief", "input": "A lake?"},
        "completions": {"prompt": ["Once upon", "Twice upon"]},
        "embeddings": {"input": "No prompt"},
    }
    rows = [{"url": f"/v1/{url}", "body": {"model": "m"} | body} for url, body in bodies.items()]
    chat, response, *raw = read(tmp_path, as_lines(rows), "a.jsonl")
    assert chat == Prompt(CHAT)
    assert response == Prompt(said(("system", "Be brief"), ("user", "A lake?")))
    model = Model(gguf_of(), vocab_only=True)
    assert [model.text(p.tokens(Template(model))) for p in raw] == ["Once upon", "Twice upon"]


@given(
    texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4),
    key=st.sampled_from(["data", "Prompts", "rows", "conversations"]),
    around=st.sampled_from([{}, {"version": 2, "tags": ["a"], "meta": {"prompt": "No"}}]),
    first=st.booleans(),
    indent=st.sampled_from([None, 1]),
    pages=st.integers(1, 2),
)
def test_a_wrapped_list_gives_its_rows(texts, key, around, first, indent, pages):
    inside = {key: [{"messages": said(("user", text))} for text in texts]}
    page = json.dumps(inside | around if first else around | inside, indent=indent)
    with tempfile.TemporaryDirectory() as folder:
        assert read(Path(folder), "\n".join([page] * pages)) == asked(*texts * pages)


def test_a_wrapper_may_have_a_system_turn_for_all_and_may_be_cut_short(tmp_path, capsys):
    text = json.dumps({"prompts": ["a", "b"], "system": "Be brief"})
    wanted = [Prompt(said(("system", "Be brief"), ("user", text))) for text in "ab"]
    assert read(tmp_path, text) == wanted
    assert read(tmp_path, '{"data": [{"prompt": "a"}, {"prom') == asked("a")
    assert "Skipped 1 cut short" in capsys.readouterr().err


@pytest.mark.parametrize("indent", [None, 1])
def test_a_row_with_a_list_is_no_wrapper(tmp_path, indent):
    row = {"examples": [{"question": "Solved"}], "prompt": "a"}
    assert read(tmp_path, json.dumps(row, indent=indent)) == asked("a")
    with pytest.raises(DistillError, match="no prompt"):
        read(tmp_path, json.dumps({"id": "1", "data": ["Asked", "Answered"]}, indent=indent))


def test_a_wrapped_list_is_streamed(tmp_path):
    count = LONGEST_ROW // 4000 + 100
    (path := tmp_path / "a.json").write_text(json.dumps({"data": [{"text": "x" * 4000}] * count}))
    tracemalloc.start()
    found = sum(1 for _ in stream_prompts(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == count and peak < path.stat().st_size / 4


@pytest.mark.parametrize("title", ["", "For March\n\n"])
@pytest.mark.parametrize("delimiter", "\t,;|")
def test_a_table_saved_as_text_gives_its_prompts(tmp_path, delimiter, title):
    texts = ["Write a poem, or two", 'Say "yes"\ntwice', "Why?"]
    table = as_table([{"id": n, "Prompt": text} for n, text in enumerate(texts)], delimiter)
    (tmp_path / "a.txt").write_text(title + table, "utf-16")
    assert read_prompts(tmp_path / "a.txt") == asked(*texts)
    assert title or read_prompts(tmp_path) == asked(*texts)


def test_text_is_a_table_only_under_a_header(tmp_path):
    assert read(tmp_path, 'prompt\n"a, b"\nc\n', "a.txt") == asked("a, b", "c")
    for lines in (["audio, text, video", "b"], ["Fix:\tx = 1", "b"], ["a", "id,text", "b", "c"]):
        assert read(tmp_path, "\n".join(lines), "a.txt") == asked(*lines)
    with pytest.raises(DistillError, match="line 1 has the columns: id, query"):
        read(tmp_path, "id\tquery\n1\ta\n2\tb\n", "a.txt")


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("run.json", '{"fingerprints": {}}', "a run's folder"),
        ("config.json", '{"model_type": "llama"}', "a model's folder"),
        ("adapter_config.json", "{}", "a model's folder"),
        ("m.gguf", "GGUF", "a model's folder"),
        ("recording.json", "{}", "a recording"),
    ],
)
def test_a_runs_folder_or_a_models_is_refused(tmp_path, name, text, kind):
    (tmp_path / "a.txt").write_text("A prompt")
    (inner := tmp_path / "z/made").mkdir(parents=True)
    (inner / "README.md").write_text("# A model card")
    (inner / name).write_text(text)
    with pytest.raises(DistillError, match=f"made is {kind} .*{name}.*Give the file"):
        read_prompts(inner)
    with pytest.raises(DistillError, match=f"holds .*made, which is {kind}.*Move it out"):
        read_prompts(tmp_path, limit=1)


def test_another_programs_files_of_those_names_are_no_cause(tmp_path):
    for name, text in {"a.txt": "a", "run.json": "[]", "config.json": '{"port": 1}'}.items():
        (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path) == asked("a")


SENTENCES = [
    ("cp1252", "Où est la bibliothèque? Ça dépend.", "¿Qué año es? ¡Mañana!", "It’s £5 – “cheap”"),  # noqa: RUF001
    ("cp1252", "naïve", "Perché è così?", "20°C ± 1"),
    ("cp1250", "Który dzień jest dziś?", "Zażółć gęślą jaźń", "Gdzie są łąki?"),
    ("cp1250", "Miért csúszós a jég? Ő tűz", "Első fejezet", "Hol a gyűrű?"),
    ("cp1250", "Proč je led kluzký?", "Příliš žluťoučký kůň", "Děkuji"),
    ("cp1254", "Buz neden kaygandır?", "Dağ nerede?", "Teşekkür ederim"),  # noqa: RUF001
    ("cp1257", "Kodėl ledas slidus?", "Ačiū", "Kur yra upė?"),
    ("macintosh", "Où est la gare à Genève?", "Déjà vu", "C’est ça"),  # noqa: RUF001
]


@given(language=st.sampled_from(SENTENCES), data=st.data())
def test_a_code_page_is_read_rightly_or_refused(language, data):
    encoding, *sentences = language
    lines = data.draw(st.lists(st.sampled_from(sentences), min_size=1, max_size=9))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.txt")).write_text("\n".join(lines), encoding)
        try:
            assert read_prompts(path) == asked(*lines)
        except DistillError as error:
            assert "UTF-8" in str(error)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Który dzień?".encode("cp1250"), "in doubt.*'Który dzieñ.*'Który dzień.*cp1250.*iconv"),
        ("Café\n".encode() + "Café\n".encode("cp1252"), "partly UTF-8"),
        ("Café\n".encode("cp1252") * 999 + "Café\n".encode(), "partly UTF-8"),
    ],
    ids=["ambiguous", "mixed", "mixed late"],
)
def test_an_encoding_in_doubt_is_named(tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(DistillError, match=message):
        read_prompts(tmp_path / "a.txt")
