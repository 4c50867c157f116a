"""Writes a GGUF's tokenizer as transformers' files, for a student whose teacher has none."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from distill.export.tokenizer import PROBES
from distill.llamacpp import Model
from distill.util.files import write_json
from distill.util.progress import note

_SPACE = "\u2581"


def write_tokenizer(model: Model, folder: Path) -> None:
    tokens = model.vocabulary.tokens
    types = model.file.get("tokenizer.ggml.token_type", [])
    has_spaces = model.vocabulary.kind in ("llama", "gemma4")
    candidates = _sentencepiece(model) if has_spaces else _byte_level(model)

    def matches(tokenizer: Tokenizer) -> int:
        return sum(tokenizer.encode(text).ids == model.tokenize(text) for text in PROBES)

    tokenizer = max(candidates, key=matches)
    if matches(tokenizer) < len(PROBES):
        note(f"warning: the student's tokenizer.json splits some text unlike {model.name}.")
    for token, kind in zip(tokens, types, strict=False):
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            special = kind != TokenType.USER_DEFINED
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=special)])
    if (bos := model.vocabulary.added_bos) is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[tokens[bos], "$A"], special_tokens=[(tokens[bos], bos)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": bos is not None,
        "add_eos_token": model.vocabulary.added_eos is not None,
        **{
            name: tokens[i]
            for name, i in (("bos_token", model.bos), ("eos_token", model.eos))
            if i >= 0
        },
    }
    if template := model.file.get("tokenizer.chat_template"):
        config["chat_template"] = template
    write_json(folder / "tokenizer_config.json", config)


def _ids(model: Model) -> dict[str, int]:
    return {token: index for index, token in enumerate(model.vocabulary.tokens)}


def _listed_merges(model: Model, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in model.file.get("tokenizer.ggml.merges", [])]
    return [pair for pair in merges if all(part in ids for part in (*pair, "".join(pair)))]


def _byte_level(model: Model) -> list[Tokenizer]:
    """Builds one tokenizer for each common way of splitting text before BPE."""

    def words(digits: str) -> list[Any]:
        pattern = (
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        return [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(False, use_regex=False)]

    gpt2 = pre.ByteLevel(add_prefix_space=False)
    splits: dict[str, list[Any]] = {
        "gpt-2": [gpt2],
        "smollm": [pre.Digits(individual_digits=True), gpt2],
        "qwen2": words(""),
        "llama-bpe": words("{1,3}"),
        "falcon": [pre.Punctuation("contiguous"), gpt2, pre.Split(Regex("[0-9]{3}"), "isolated")],
    }
    named = model.file.get("tokenizer.ggml.pre")
    ids = _ids(model)
    merges = _listed_merges(model, ids)
    tokenizers = []
    for name in [named] if named in splits else splits:
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=name == "llama-bpe"))
        tokenizer.pre_tokenizer = pre.Sequence(splits[name])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizers.append(tokenizer)
    return tokenizers


def _sentencepiece(model: Model) -> list[Tokenizer]:
    ids = _ids(model)
    scores = model.file.get("tokenizer.ggml.scores") or [0] * len(ids)
    listed = _listed_merges(model, ids) if model.vocabulary.kind == "gemma4" else []
    merges = listed or [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    spaces: list[Any] = [normalizers.Replace(" ", _SPACE)]
    joins = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.file.get("tokenizer.ggml.add_space_prefix", True):
        spaces.insert(0, normalizers.Prepend(_SPACE))
        joins.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(spaces)
    tokenizer.decoder = decoders.Sequence(joins)
    return [tokenizer]
