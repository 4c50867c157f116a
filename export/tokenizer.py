"""Turns a transformers tokenizer into GGUF keys, and checks them by tokenising with both."""

import re
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValue, GGUFValueType, TokenType
from tokenizers import Tokenizer

from distill.formats.gguf_file import Metadata
from distill.formats.gguf_writer import write_gguf
from distill.llamacpp import Model
from distill.llamacpp.model import END_TOKENS
from distill.llamacpp.vocab import Vocabulary
from distill.models.locating import locate
from distill.models.weights import Weights, head_config, open_gguf
from distill.util.errors import DistillError
from distill.util.files import read_json
from distill.util.progress import note

TOKENS = "tokenizer.ggml.tokens"

# llama.cpp's names for the ways of splitting text before BPE, the commonest first.
_PRE_TOKENIZERS = (
    *("gpt-2", "smollm", "qwen2", "llama-bpe", "falcon", "tekken", "gpt-4o", "deepseek-v3"),
    *("deepseek-llm", "deepseek-coder", "dbrx", "default"),
)
PROBES = (
    "Hello world, it's 2024! I'LL pay $1,234,567.89 (or 1000000%)... They'Re DON'T; you've",
    "def f(x):\n\tif x>=10:\r\n        return  x**2  # ok?!\n\n\n   \n  12   345 end  ",
    "Größe café naïve — 你好，世界 Привет 🙂🚀 a_b-c/d.e @user #tag <b>camelCaseHTML</b> ``x''",
    '1. One:\n\n- two.\n(three) "four" [5]\n 6  7\n\n8 3333333 0.5 -1 x.y,z!\n',
)


def tokenizer_of(model: str | Path) -> Model:
    """Loads a model's tokenizer without fetching or converting its weights."""
    return load_vocabulary(vocabulary_keys(locate(model, weights=False)), str(model))


def vocabulary_of(model: str | Path) -> Vocabulary:
    return tokenizer_of(model).vocabulary


def vocabulary_keys(model: Path) -> Metadata:
    """Gives the `tokenizer.*` keys of a GGUF, or those that a folder converts to."""
    if model.is_file():
        keys = open_gguf(model).tokenizer_keys()
        if TOKENS not in keys:
            raise DistillError(f"{model} has no vocabulary. Give a language model's GGUF.")
        return keys
    head_size = (head_config(model) or {}).get("vocab_size")
    return tokenizer_keys(model, head_size or Weights(model).shape.vocab)


def tokenizer_keys(folder: Path, vocab_size: int) -> Metadata:
    """`vocab_size` is the embedding's; rows beyond the tokenizer get placeholder tokens."""
    file = folder / "tokenizer.json"
    if not file.is_file():
        raise DistillError(
            f"{folder} has no tokenizer.json. Save the tokenizer there with transformers' "
            "save_pretrained, or use a GGUF of the model."
        )
    spec = read_json(file)
    if spec.get("model", {}).get("type", "BPE") != "BPE":
        raise DistillError(f"{file} is not a BPE tokenizer. Use a GGUF of the model.")
    try:
        original = Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise DistillError(f"{file} can't be read ({error}). Download it again.") from None
    original.no_padding()  # Training leaves these in the file, and transformers turns them off.
    original.no_truncation()
    keys = _best_reading(_keys(folder, spec, vocab_size), original, folder)
    return keys | _end_keys(folder, keys)


def load_vocabulary(keys: Metadata, name: str = "the model") -> Model:
    """Loads llama.cpp's tokenizer for these keys."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        write_gguf(path := Path(scratch, "vocabulary.gguf"), "llama", keys, {})
        return Model(path, vocab_only=True, name=name)


def _keys(folder: Path, spec: dict[str, Any], vocab_size: int) -> Metadata:
    sentencepiece = spec["model"].get("byte_fallback", False)
    texts = {index: text for text, index in spec["model"]["vocab"].items()}
    types = dict.fromkeys(texts, TokenType.NORMAL)
    if sentencepiece:
        types |= {i: TokenType.BYTE for i, x in texts.items() if re.fullmatch("<0x[0-9A-F]{2}>", x)}
    for added in spec.get("added_tokens", []):
        if added["special"] and added["id"] >= vocab_size:  # Gemma 3's image token has no row.
            continue
        control = added["special"] or re.fullmatch(r"<[|｜].*[|｜]>", added["content"])
        texts[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if control else TokenType.USER_DEFINED
    if max(texts) >= vocab_size:
        raise DistillError(
            f"{folder} has {max(texts) + 1} tokens but {vocab_size} embedding rows. "
            "Use the tokenizer that the model was trained with."
        )
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_token_list([texts.get(i, f"[PAD{i}]") for i in range(vocab_size)])
    writer.add_token_types([int(types.get(i, TokenType.UNUSED)) for i in range(vocab_size)])
    if sentencepiece:
        writer.add_token_scores(_merge_scores(spec["model"], vocab_size))
    config_file = folder / "tokenizer_config.json"
    config = read_json(config_file) if config_file.is_file() else {}
    if config.get("add_prefix_space") is not None:
        writer.add_add_space_prefix(config["add_prefix_space"])
    special = gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=vocab_size)
    if "'ByteLevel'" in repr(spec.get("post_processor")):
        special.add_special_token.setdefault("eos", False)
    if (main := folder / "chat_template.jinja").is_file():
        others = sorted(folder.glob("additional_chat_templates/*.jinja"))
        files = {"default": main} | {file.stem: file for file in others}
        special.chat_template = [
            {"name": name, "template": file.read_text("utf-8")} for name, file in files.items()
        ]
    special.add_to_gguf(writer, quiet=True)
    if isinstance(clean := config.get("clean_up_tokenization_spaces"), bool):
        writer.add_bool("tokenizer.ggml.clean_spaces", clean)
    if "'NFC'" in repr(spec.get("normalizer")):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    return {key: value for key, value in writer.kv_data[0].items() if key.startswith("tokenizer.")}


def _end_keys(folder: Path, keys: Metadata) -> Metadata:
    """Adds the end tokens that llama.cpp would miss. It has room for two; we keep them all."""
    files = filter(Path.is_file, (folder / "generation_config.json", folder / "config.json"))
    listed = next((read_json(file).get("eos_token_id") for file in files), None)
    ids = {i for i in np.ravel([listed]).tolist() if i in range(len(keys[TOKENS].value))}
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


def _best_reading(keys: Metadata, original: Tokenizer, folder: Path) -> Metadata:
    """Adds the settings under which llama.cpp tokenises as the original does."""

    def pre(name: str) -> Metadata:
        return {"tokenizer.ggml.pre": GGUFValue(name, GGUFValueType.STRING)}

    if keys["tokenizer.ggml.model"].value == "llama":
        unspaced = {"tokenizer.ggml.add_space_prefix": GGUFValue(False, GGUFValueType.BOOL)}
        readings = [pre("default"), pre("default") | unspaced]
    else:
        readings = [pre(name) for name in _PRE_TOKENIZERS]
    expected = [original.encode(text, add_special_tokens=False).ids for text in PROBES]
    matches = []
    for reading in readings:
        model = load_vocabulary(keys | reading, str(folder))
        matches.append(
            sum(model.tokenize(x) == ids for x, ids in zip(PROBES, expected, strict=True))
        )
        if matches[-1] == len(PROBES):
            break
    else:
        note(
            f"warning: llama.cpp splits some text differently from {folder}'s tokenizer. "
            "That does no harm in a draft; for a target, prefer its publisher's GGUF."
        )
    # Stated outright, because llama.cpp's default depends on the pre-tokenizer.
    adds_bos = GGUFValue(original.encode("a").ids[:1] == [model.bos], GGUFValueType.BOOL)
    return {"tokenizer.ggml.add_bos_token": adds_bos} | keys | readings[matches.index(max(matches))]
