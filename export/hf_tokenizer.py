"""Writes a GGUF's tokenizer as transformers' files, for a student whose teacher has none."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from distill.export.tokenizer import NFC, PROBES, SPACE, SPACED_BPE
from distill.llamacpp import Model
from distill.util.errors import DistillError
from distill.util.files import write_json

_TEMPLATE = "tokenizer.chat_template"


def require_rebuilt_exactly(model: Model) -> None:
    """A draft needs no such check, since it is exported with the GGUF's own tokenizer."""
    if _matches(_rebuilt(model), model) < len(PROBES):
        raise DistillError(
            f"a tokenizer.json can't be made that splits text as {model.name} does. "
            "Give the model's transformers folder, or cut its depth into a .gguf."
        )


def _matches(tokenizer: Tokenizer, model: Model) -> int:
    return sum(tokenizer.encode(text).ids == model.tokenize(text) for text in PROBES)


def _rebuilt(model: Model) -> Tokenizer:
    types = model.file.get("tokenizer.ggml.token_type", [])
    added = [
        AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
        for token, kind in zip(model.vocabulary.tokens, types, strict=False)
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]
    kinds = {model.vocabulary.kind, model.file.get("tokenizer.ggml.pre")}
    has_spaces = kinds & {"llama", "gemma4", SPACED_BPE}
    candidates = _sentencepiece(model) if has_spaces else _byte_level(model)
    for tokenizer in candidates:
        tokenizer.add_tokens(added)
    return max(candidates, key=lambda tokenizer: _matches(tokenizer, model))


def write_tokenizer(model: Model, folder: Path) -> None:
    tokens = model.vocabulary.tokens
    tokenizer = _rebuilt(model)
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
    templates = [
        {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": field.value}
        for key, field in model.file.metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.") and field.value
    ]
    if len(templates) > 1:
        config["chat_template"] = templates
    elif templates:
        config["chat_template"] = templates[0]["template"]
    write_json(folder / "tokenizer_config.json", config)


def _ids(model: Model) -> dict[str, int]:
    return {token: index for index, token in enumerate(model.vocabulary.tokens)}


def _listed_merges(model: Model, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in model.file.get("tokenizer.ggml.merges", [])]
    return [pair for pair in merges if all(part in ids for part in (*pair, "".join(pair)))]


def _byte_level(model: Model) -> list[Tokenizer]:
    """Builds one tokenizer for each common way of splitting text before BPE."""

    def split(*patterns: str) -> list[Any]:
        steps = (pre.Split(Regex(pattern), "isolated") for pattern in patterns)
        return [*steps, pre.ByteLevel(False, use_regex=False)]

    def words(word: str, digits: str, after_marks: str = "") -> list[Any]:
        marks = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*"
        return split(rf"{word}|\p{{N}}{digits}|{marks}|\s*[\r\n]+|\s+(?!\S)|\s+")

    def by_case(ending: str) -> str:
        upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
        return f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"

    lead = r"[^\r\n\p{L}\p{N}]?"
    contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    word = rf"{contraction}|{lead}\p{{L}}+"
    gpt2 = pre.ByteLevel(add_prefix_space=False)
    splits: dict[str, list[Any]] = {
        "gpt-2": [gpt2],
        "smollm": [pre.Digits(individual_digits=True), gpt2],
        "qwen2": words(word, ""),
        "llama-bpe": words(word, "{1,3}"),
        "tekken": words(by_case(""), "", "/"),
        "gpt-4o": words(by_case(f"{contraction}?"), "{1,3}", "/"),
        "deepseek-coder": split(
            r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"
        ),
        "falcon": [pre.Punctuation("contiguous"), gpt2, pre.Split(Regex("[0-9]{3}"), "isolated")],
    }
    named = model.file.get("tokenizer.ggml.pre")
    ids = _ids(model)
    merges = _listed_merges(model, ids)
    tokenizers = []
    for name in [named] if named in splits else splits:
        tokenizer = Tokenizer(
            models.BPE(ids, merges, ignore_merges=name in ("llama-bpe", "tekken"))
        )
        tokenizer.pre_tokenizer = pre.Sequence(splits[name])
        tokenizer.decoder = decoders.ByteLevel()
        if model.file.get(NFC):
            tokenizer.normalizer = normalizers.NFC()
        tokenizers.append(tokenizer)
    return tokenizers


def _sentencepiece(model: Model) -> list[Tokenizer]:
    ids = _ids(model)
    scores = model.file.get("tokenizer.ggml.scores") or [0] * len(ids)
    listed = _listed_merges(model, ids) if model.vocabulary.kind != "llama" else []
    merges = listed or [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    spaces: list[Any] = [normalizers.Replace(" ", SPACE)]
    joins = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.file.get("tokenizer.ggml.add_space_prefix", model.vocabulary.kind == "llama"):
        spaces.insert(0, normalizers.Prepend(SPACE))
        joins.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(spaces)
    tokenizer.decoder = decoders.Sequence(joins)
    return [tokenizer]
