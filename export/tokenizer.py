"""Turns a transformers tokenizer into GGUF keys, and checks them by tokenising with both."""

import logging
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from gguf import GGUFValue, GGUFValueType, TokenType

from distill.export.saved_tokenizer import SavedTokenizer, listed_end_tokens, load_tokenizer
from distill.formats.gguf_file import Metadata
from distill.formats.gguf_writer import write_gguf
from distill.llamacpp import Model
from distill.llamacpp.model import END_TOKENS
from distill.llamacpp.vocabulary.matching import Vocabulary
from distill.models.locating import locate
from distill.models.weights import Weights, head_config, open_gguf
from distill.util.errors import DistillError

TOKENS = "tokenizer.ggml.tokens"
NFC = "tokenizer.ggml.normalizer.nfc"
SPACE = "\u2581"
SPACED_BPE = "sarvam-moe"  # This pre-tokenizer applies merges to text with that mark for a space.

_ENDS = ("tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id")
# llama.cpp leaves out NFC, but that changes no text that is already composed, as nearly all is.
_COMPOSING = {"type": "NFC"}
_NORMALISERS = (
    _COMPOSING,
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
)

# llama.cpp's names for the ways of splitting text before BPE, the commonest first.
_PRE_TOKENIZERS = (
    *("gpt-2", "smollm", "qwen2", "llama-bpe", "falcon", "tekken", "gpt-4o", "deepseek-v3"),
    *("deepseek-llm", "deepseek-coder", "dbrx", "default", "tekken-num3", "seed-coder"),
    *("bloom", "viking", "minicpm5", "bailingmoe", "superbpe"),
)
PROBES = (
    "Hello world, it's 2024! I'LL pay $1,234,567.89 (or 1000000%)... They'Re DON'T; you've",
    "def f(x):\n\tif x>=10:\r\n        return  x**2  # ok?!\n\n\n   \n  12   345 end  ",
    "Größe café naïve — 你好，世界 Привет 🙂🚀 a_b-c/d.e @user #tag <b>camelCaseHTML</b> ``x''",
    '1. One:\n\n- two.\n(three) "four" [5]\n 6  7\n\n8 3333333 0.5 -1 x.y,z!\n',
    'class A(B):\n    """Doc."""\n\n    def __init__(self, n: int = 0) -> None:\n'
    "        self.items = {k: v[1:] for k, v in os.environ.items() if k != '_id'}\n\n\n"
    "| a | b |\n|---|---|\n| `--size` | 25% |\n\n// see https://x.org/a?b=1&c=2;\n/* ok */\n"
    "for (i = 0; i < n; i++) {\n\t\tgetElementById($el)->toString();\n}\n## It's isn't\n",
)


def tokenizer_of(model: str | Path, *, exact: bool = False) -> Model:
    """Loads a model's tokenizer without fetching or converting its weights."""
    return load_vocabulary(vocabulary_keys(locate(model, weights=False), exact=exact), str(model))


def vocabulary_of(model: str | Path) -> Vocabulary:
    return tokenizer_of(model).vocabulary


def vocabulary_keys(model: Path, *, exact: bool = False) -> Metadata:
    """Gives the `tokenizer.*` keys of a GGUF, or those that a folder converts to."""
    if model.is_file():
        keys = open_gguf(model).tokenizer_keys()
        if TOKENS not in keys:
            raise DistillError(f"{model} has no vocabulary. Give a language model's GGUF.")
        return keys
    head_size = (head_config(model) or {}).get("vocab_size")
    return tokenizer_keys(model, head_size or Weights(model).shape.vocab, exact=exact)


def tokenizer_keys(folder: Path, vocab_size: int, *, exact: bool = False) -> Metadata:
    """`vocab_size` is the embedding's; rows beyond the tokenizer get placeholder tokens.

    With `exact`, a tokenizer that llama.cpp would apply in another way is refused. A draft needs
    no such check, since it reads the target's tokens.
    """
    saved = load_tokenizer(folder)
    keys, matches = _best_reading(_keys(saved, vocab_size), saved)
    step = _lacking_step(saved, keys) or (not matches and "its way of splitting text")
    if exact and step:
        raise DistillError(
            f"llama.cpp would tokenise text unlike {folder}, since it lacks {step}. Give a GGUF "
            "from the model's publisher. To use it only as a draft, convert it with: "
            f"distill export {shlex.quote(str(folder))} --match TARGET --out draft.gguf"
        )
    return keys | _end_keys(folder, keys)


def load_vocabulary(keys: Metadata, name: str = "the model") -> Model:
    """Loads llama.cpp's tokenizer for these keys."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        write_gguf(path := Path(scratch, "vocabulary.gguf"), "llama", keys, {})
        return Model(path, vocab_only=True, name=name)


def _tokens(saved: SavedTokenizer, vocab_size: int) -> dict[int, tuple[str, TokenType]]:
    model = saved.spec["model"]
    tokens = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    if sentencepiece := model.get("byte_fallback"):
        bytes_ = (f"<0x{byte:02X}>" for byte in range(256))
        tokens |= {model["vocab"][x]: (x, TokenType.BYTE) for x in bytes_ if x in model["vocab"]}
    coded = re.compile(f"{SPACE}|^<0x..>$" if sentencepiece else "[ĠĊ]")
    needed = {token["content"] for token in saved.spec.get("added_tokens", [])}
    for index, token in saved.tokenizer.get_added_tokens_decoder().items():
        text = token.content
        if index >= vocab_size and (token.special or text not in needed):
            continue  # Gemma 3's image token has no row.
        if token.special or re.fullmatch(r"<[|｜].*[|｜]>", text):
            tokens[index] = text, TokenType.CONTROL
        # llama.cpp writes an added token as it is spelt. So one that is spelt in the vocabulary's
        # own code, as Gemma's runs of spaces are, stays an ordinary token.
        elif not (index in tokens and coded.search(text)):
            tokens[index] = (
                text.replace(SPACE, " ") if sentencepiece else text,
                TokenType.USER_DEFINED,
            )
    if max(tokens) >= vocab_size:
        raise DistillError(
            f"{saved.folder} has {max(tokens) + 1} tokens but {vocab_size} embedding rows. "
            "Use the tokenizer that the model was trained with."
        )
    return tokens


def _keys(saved: SavedTokenizer, vocab_size: int) -> Metadata:
    spec, config = saved.spec, saved.settings
    sentencepiece = spec["model"].get("byte_fallback", False)
    known = _tokens(saved, vocab_size)
    tokens = [known.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(vocab_size)]
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([int(kind) for _, kind in tokens])
    if sentencepiece:
        writer.add_token_scores(_merge_scores(spec["model"], vocab_size))
    if config.get("add_prefix_space") is not None:
        writer.add_add_space_prefix(config["add_prefix_space"])
    special = _special_vocab(saved, vocab_size)
    special.add_to_gguf(writer, quiet=True)
    if isinstance(clean := config.get("clean_up_tokenization_spaces"), bool):
        writer.add_bool("tokenizer.ggml.clean_spaces", clean)
    if _COMPOSING in _normalisers(spec.get("normalizer")):
        writer.add_bool(NFC, True)
    return {key: value for key, value in writer.kv_data[0].items() if key.startswith("tokenizer.")}


def _special_vocab(saved: SavedTokenizer, vocab_size: int) -> gguf.SpecialVocab:
    """Has the gguf package read merges, special ids and templates, and adds what it overlooks."""
    folder = saved.folder
    merges = not saved.spec["model"].get("byte_fallback")
    # It warns of pairs of texts, which a language model never gets, and of what we check.
    logging.getLogger("gguf.vocab").setLevel(logging.ERROR)
    try:
        special = gguf.SpecialVocab(folder, load_merges=merges, n_vocab=vocab_size)
    except ValueError as error:
        raise DistillError(
            f"the tokenizer of {folder} can't be read ({error}). "
            "Save it again with transformers' save_pretrained."
        ) from None
    if "eot" not in special.special_token_ids:  # It then has the EOS that the tokenizer appends.
        special.special_token_ids |= {k: i for k, i in saved.named_ids().items() if i < vocab_size}
    if ends := [token for token in listed_end_tokens(folder) if token < vocab_size]:
        special.special_token_ids.setdefault("eos", ends[0])  # llama.cpp would take token 11.
    if "'ByteLevel'" in repr(saved.spec.get("post_processor")):
        special.add_special_token.setdefault("eos", False)
    if "add_bos_token" not in saved.settings:  # Tokenising shows it better.
        special.add_special_token.pop("bos", None)
    if isinstance(templates := saved.settings.get("chat_template"), dict):
        special.chat_template = [{"name": n, "template": x} for n, x in templates.items()]
    if (main := folder / "chat_template.jinja").is_file():
        others = sorted(folder.glob("additional_chat_templates/*.jinja"))
        files = {"default": main} | {file.stem: file for file in others}
        special.chat_template = [
            {"name": name, "template": file.read_text("utf-8")} for name, file in files.items()
        ]
    return special


def _end_keys(folder: Path, keys: Metadata) -> Metadata:
    """Adds the end tokens that llama.cpp would miss. It has room for two; we keep them all."""
    ids = {token for token in listed_end_tokens(folder) if token < len(keys[TOKENS].value)}
    if eos := keys.get("tokenizer.ggml.eos_token_id"):
        ids.discard(eos.value)
    if not (missed := ids and sorted(ids - load_vocabulary(keys, str(folder)).end_tokens)):
        return {}
    slots = [f"tokenizer.ggml.{name}_token_id" for name in ("eot", "eom")]
    free = zip((slot for slot in slots if slot not in keys), missed, strict=False)
    return {slot: GGUFValue(token, GGUFValueType.UINT32) for slot, token in free} | {
        END_TOKENS: GGUFValue(missed, GGUFValueType.ARRAY, GGUFValueType.INT32)
    }


def _merge_scores(model: dict[str, Any], vocab_size: int) -> list[float]:
    """SentencePiece joins the pair with the best score first, so a score is a merge's rank."""
    scores = [-1e9] * vocab_size
    for rank, merge in reversed(list(enumerate(model["merges"]))):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        scores[model["vocab"]["".join(pair)]] = -float(rank)
    return scores


def _normalisers(spec: dict[str, Any] | None) -> list[dict[str, Any]]:
    if spec and spec["type"] == "Sequence":
        return [step for part in spec["normalizers"] for step in _normalisers(part)]
    return [spec] if spec else []


def _lacking_step(saved: SavedTokenizer, keys: Metadata) -> str | None:
    """Names what the probes might not show."""
    for step in _normalisers(saved.spec.get("normalizer")):
        if step not in _NORMALISERS:
            return f"its normaliser, {step['type']}"
    ends = [keys[key].value if key in keys else None for key in _ENDS]
    plain, whole = saved.encode("a"), saved.tokenizer.encode("a").ids
    if whole not in (plain, [ends[0], *plain], [*plain, ends[1]], [ends[0], *plain, ends[1]]):
        return "the tokens that it puts around every text"
    # A special token that no prompt has, such as a mask, does no harm.
    written = [field.value for key, field in keys.items() if "chat_template" in key]
    for index, token in saved.tokenizer.get_added_tokens_decoder().items():
        used = not token.special or index in ends or any(token.content in x for x in written)
        for option in ("lstrip", "rstrip", "single_word"):
            if used and getattr(token, option):
                return f"the {option} of its token {token.content!r}"
    return None


def _readings(saved: SavedTokenizer) -> Iterator[Metadata]:
    """Yields the settings under which llama.cpp might tokenise as it does, the commonest first."""

    def named(**names: str) -> Metadata:
        return {f"tokenizer.ggml.{k}": GGUFValue(v, GGUFValueType.STRING) for k, v in names.items()}

    if not saved.spec["model"].get("byte_fallback"):
        yield from (named(pre=name) for name in _PRE_TOKENIZERS)
        return
    unspaced = {"tokenizer.ggml.add_space_prefix": GGUFValue(False, GGUFValueType.BOOL)}
    yield named(pre="default")
    yield named(pre="default") | unspaced
    # SentencePiece joins any two tokens that spell a third. This joins only the listed pairs.
    merges = [x if isinstance(x, str) else " ".join(x) for x in saved.spec["model"]["merges"]]
    listed = GGUFValue(merges, GGUFValueType.ARRAY, GGUFValueType.STRING)
    if merges:
        yield named(model="gpt2", pre=SPACED_BPE) | unspaced | {"tokenizer.ggml.merges": listed}


def _best_reading(keys: Metadata, saved: SavedTokenizer) -> tuple[Metadata, bool]:
    """Adds the settings under which llama.cpp tokenises most alike. Says if it always does."""
    expected = [saved.encode(text) for text in PROBES]
    most, best = -1, keys
    for reading in _readings(saved):
        model = load_vocabulary(keys | reading, str(saved.folder))
        matches = sum(model.tokenize(x) == ids for x, ids in zip(PROBES, expected, strict=True))
        if matches > most:
            # Stated outright, because llama.cpp's default depends on the pre-tokenizer.
            adds = GGUFValue(saved.tokenizer.encode("a").ids[:1] == [model.bos], GGUFValueType.BOOL)
            most, best = matches, {"tokenizer.ggml.add_bos_token": adds} | keys | reading
        if most == len(PROBES):
            break
    return best, most == len(PROBES)
