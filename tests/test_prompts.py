import json

import pytest

from distill import DistillError
from distill.prompts import built_in_prompts, read_prompts

TEXT = "Où est\u2028la gare?"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": TEXT}, {"role": "assistant", "content": None}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]},
        {"conversations": [{"from": "human", "value": TEXT}, {"from": "gpt", "value": "Là"}]},
        {"turns": [TEXT, "And then?"]},
        {"instruction": TEXT, "input": "", "output": "Là"},
        {"Prompt": TEXT},
        TEXT,
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_shape_gives_the_same_prompts(tmp_path, row, encoding):
    line = json.dumps(row, ensure_ascii=False)
    files = {
        "a.jsonl": f"{line}\r\n\r\n{line}",
        "a.json": f"[{line},\n{line}]",
        "a.txt": f"{TEXT}\r\n{TEXT}\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert [p.messages for p in read_prompts(tmp_path / name)] == [
            [{"role": "user", "content": TEXT}]
        ] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"a"\n{"id": 1}', "line 2 has no prompt.*id"),
        ('"a"\n{"pro', "line 2 is not valid"),
        ("\n", "no prompts"),
    ],
)
def test_a_bad_row_is_named(tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(DistillError, match=message):
        read_prompts(tmp_path / "a.jsonl")


def test_the_first_built_in_prompts_cover_every_category():
    prompts = built_in_prompts()
    assert {p.category for p in prompts[:6]} == {p.category for p in prompts}
