"""A folder's tokenizer converts to one that works as transformers' does, or is refused."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from gguf import GGUFValue, GGUFValueType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

import distill
from distill.export.hf_tokenizer import write_tokenizer
from distill.export.tokenizer import load_vocabulary, tokenizer_keys, tokenizer_of, vocabulary_keys
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model
from distill.util.files import read_json, write_json
from tests import odd, tiny, upstream

ROWS = tiny.VOCAB + 16
NEW = ["<quote>", "</quote>", "<|turn|>", "two words", "<|im_start|>"]
TEXT = f"Say {' it '.join(NEW)}<|im_end|>."
MARK = "\u2581"
CODE = Path(odd.__file__).read_text()


@pytest.fixture
def folder(folder_of, tmp_path):
    return shutil.copytree(folder_of(), tmp_path / "model")


def some(**options):
    return st.lists(st.sampled_from(NEW), unique=True, **options)


@given(
    st.none() | some(), some(), some(), some(), some(max_size=1), some(max_size=1), st.booleans()
)
def test_added_tokens_from_every_source(
    tmp_path_factory, in_config, in_older_file, extra, extra_in_map, eos, eos_in_map, newer_name
):
    folder = tiny.save_tokenizer(tmp_path_factory.mktemp("words"))
    key = "extra_special_tokens" if newer_name else "additional_special_tokens"
    settings = {key: extra} | ({"eos_token": eos[0]} if eos else {})
    if in_config is not None:
        listed = ({"content": text, "special": "|" in text} for text in in_config)
        settings["added_tokens_decoder"] = dict(enumerate(listed, tiny.VOCAB))
    tiny.edit(folder / "tokenizer_config.json", **settings)
    write_json(
        folder / "added_tokens.json", {x: i for i, x in enumerate(in_older_file, tiny.VOCAB)}
    )
    named = {"eos_token": {"content": eos_in_map[0]}} if eos_in_map else {}
    write_json(folder / "special_tokens_map.json", {key: extra_in_map} | named)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = load_vocabulary(tokenizer_keys(folder, ROWS, exact=True))
    assert ours.tokenize(TEXT) == theirs.encode(TEXT)
    assert ours.text(theirs.encode(TEXT)) == TEXT and ours.eos == theirs.eos_token_id


@pytest.mark.parametrize("every_pair", [True, False])
def test_runs_of_spaces_that_are_added_tokens(tmp_path, every_pair):
    runs = [MARK * n for n in range(1, 9)]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *runs]
    merges = [(run[:n], run[n:]) for run in runs[::-1] for n in range(len(run) - 1, 0, -1)]
    merges = [pair for pair in merges if every_pair or pair[1] == MARK]
    words = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges, byte_fallback=True))
    words.normalizer = normalizers.Replace(" ", MARK)
    words.decoder = decoders.Sequence([decoders.Replace(MARK, " "), decoders.ByteFallback()])
    words.add_tokens([AddedToken(run, normalized=False) for run in runs[1:]])
    words.save(str(tmp_path / "tokenizer.json"))
    ours = load_vocabulary(tokenizer_keys(tmp_path, len(pieces), exact=True))
    assert ours.tokenize(CODE) == words.encode(CODE).ids and ours.text(ours.tokenize(CODE)) == CODE
    write_tokenizer(ours, tmp_path)
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(CODE).ids == ours.tokenize(
        CODE
    )


def stripping(spec):
    return {"added_tokens": [token | {"rstrip": True} for token in spec["added_tokens"]]}


def wrapping(spec):
    marks = [("<|endoftext|>", 0), ("<|im_start|>", 1)]
    template = processors.TemplateProcessing("<|endoftext|> <|im_start|> $A", special_tokens=marks)
    return {"post_processor": json.loads(template.__getstate__())}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: {"normalizer": {"type": "Lowercase"}}, "normaliser, Lowercase"),
        (lambda _: {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFD"}]}}, "NFD"),
        (lambda x: {"pre_tokenizer": x["pre_tokenizer"] | {"add_prefix_space": True}}, "splitting"),
        (stripping, "rstrip of its token"),
        (wrapping, "puts around every text"),
    ],
)
def test_an_inexact_tokenizer_serves_only_a_matched_draft(folder, gguf_of, tmp_path, change, cause):
    tiny.edit(file := folder / "tokenizer.json", **change(read_json(file)))
    for use in [
        *[lambda: distill.chat(folder, prompt="Hi")] * 2,
        lambda: distill.export_gguf(folder, tmp_path / "m.gguf"),
        lambda: distill.prune_model(
            folder, tmp_path / "cut", drop="1", repair=False, compare=False
        ),
        lambda: distill.run(folder, size="50%", tokens="1k", out=tmp_path / "run"),
    ]:
        with pytest.raises(distill.DistillError, match=f"{cause}.*--match TARGET"):
            use()
    assert not (tmp_path / "run").exists()
    distill.export_gguf(folder, tmp_path / "m.gguf", match=gguf_of())
    assert distill.check_draft(gguf_of(), tmp_path / "m.gguf")["compatible"]


def test_composing_characters_is_no_reason_to_refuse(folder):
    tiny.edit(folder / "tokenizer.json", normalizer={"type": "NFC"})
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text := "café 한글")
    assert tokenizer_of(folder, exact=True).tokenize(text) == expected


@pytest.mark.skipif(not upstream.SOURCE, reason="`make test` fetches llama.cpp's source for this")
@pytest.mark.parametrize("pre", ["deepseek-coder", "tekken", "gpt-4o"])
def test_a_real_vocabulary_splits_code_alike_after_a_round_trip(tmp_path, pre):
    file = GGUFFile(Path(upstream.SOURCE, "models/ggml-vocab-deepseek-coder.gguf"))
    named = {"tokenizer.ggml.pre": GGUFValue(pre, GGUFValueType.STRING)}
    write_tokenizer(model := load_vocabulary(file.tokenizer_keys() | named), tmp_path)
    rebuilt = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    again = load_vocabulary(tokenizer_keys(tmp_path, model.vocab_size, exact=True))
    expected = rebuilt.encode(CODE, add_special_tokens=False).ids
    assert model.tokenize(CODE) == again.tokenize(CODE) == expected


def test_a_gguf_is_not_cut_into_a_folder_with_another_tokenizer(gguf_of, tmp_path):
    teacher = odd.rewritten(
        gguf_of(), tmp_path / "m.gguf", keys={"tokenizer.ggml.pre": "chameleon"}
    )
    with pytest.raises(distill.DistillError, match=r"tokenizer\.json can't be made"):
        distill.prune_model(teacher, tmp_path / "cut", drop="1", repair=False, compare=False)


@pytest.mark.parametrize("listed_in", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("from_gguf", [True, False])
def test_a_cut_keeps_end_tokens_templates_and_added_tokens(
    folder_of, tmp_path, listed_in, from_gguf
):
    teacher = shutil.copytree(folder_of(vocab_size=ROWS), tmp_path / "model")
    if listed_in == "config.json":
        (teacher / "generation_config.json").unlink()
    tiny.edit(teacher / listed_in, eos_token_id=(ends := [2, 70, 71, 72, 73]))
    write_json(teacher / "added_tokens.json", {"<quote>": tiny.VOCAB})
    (teacher / "additional_chat_templates").mkdir()
    (teacher / "additional_chat_templates/tool_use.jinja").write_text("tools")
    keys = vocabulary_keys(teacher)
    if from_gguf:
        distill.export_gguf(teacher, teacher := tmp_path / "m.gguf")
    distill.prune_model(
        teacher, cut := tmp_path / "cut", ffn=128, repair=False, compare=False, text=odd.__file__
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(cut)
    assert set(model.generation_config.eos_token_id) >= set(ends)
    words = transformers.AutoTokenizer.from_pretrained(cut)
    assert words.chat_template == {"default": tiny.CHATML, "tool_use": "tools"}
    assert words.encode("<quote>") == [tiny.VOCAB]
    distill.export_gguf(cut, tmp_path / "cut.gguf")
    assert Model(tmp_path / "cut.gguf").end_tokens == load_vocabulary(keys).end_tokens >= set(ends)


def test_an_eos_that_only_a_list_names(folder):
    tiny.edit(folder / "tokenizer_config.json", eos_token=None)
    for file in ("config.json", "generation_config.json"):
        tiny.edit(folder / file, eos_token_id=[70, 71])
    assert tokenizer_of(folder).end_tokens - {0, 2} == {70, 71}  # llama.cpp knows those by name.
