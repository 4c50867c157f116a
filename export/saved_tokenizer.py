"""Loads a folder's tokenizer as transformers does, from all of the files that add to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from distill.models.checkpoint import GENERATION
from distill.util.errors import DistillError
from distill.util.files import read_json

NAMED = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")

_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")

Json = dict[str, Any]


@dataclass(frozen=True)
class SavedTokenizer:
    folder: Path
    spec: Json  # tokenizer.json
    settings: Json  # tokenizer_config.json, with what older files say
    tokenizer: Tokenizer  # It has every added token.

    def named_ids(self) -> dict[str, int]:
        """Gives the ids of the BOS, the EOS and the like."""
        named = {kind: token for kind in NAMED if (token := self.settings.get(f"{kind}_token"))}
        ids = {kind: self.tokenizer.token_to_id(_token(x).content) for kind, x in named.items()}
        return {kind: index for kind, index in ids.items() if index is not None}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids


def load_tokenizer(folder: Path) -> SavedTokenizer:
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
        tokenizer = Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise DistillError(f"{file} can't be read ({error}). Download it again.") from None
    tokenizer.no_padding()  # Training leaves these in the file, and transformers turns them off.
    tokenizer.no_truncation()
    try:
        settings, listed = _settings_and_tokens(folder, tokenizer)
        _add_tokens(tokenizer, settings, listed)
    except (AttributeError, TypeError, ValueError) as error:
        raise DistillError(
            f"the tokenizer files of {folder} list a token that is not valid ({error}). "
            "Save the tokenizer again with transformers' save_pretrained."
        ) from None
    return SavedTokenizer(folder, spec, settings, tokenizer)


def listed_end_tokens(folder: Path) -> list[int]:
    """Gives the tokens at which transformers' `generate` stops."""
    config = _read(folder / GENERATION) or _read(folder / "config.json")
    listed = config.get("eos_token_id")
    if listed is None:
        listed = config.get("text_config", {}).get("eos_token_id")
    return [token for token in np.ravel([listed]).tolist() if isinstance(token, int) and token >= 0]


def _settings_and_tokens(folder: Path, tokenizer: Tokenizer) -> tuple[Json, dict[int, AddedToken]]:
    """The two older files count only where the config has no list of added tokens."""
    settings = _read(folder / "tokenizer_config.json")
    if not settings.get("extra_special_tokens") and "additional_special_tokens" in settings:
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    if "added_tokens_decoder" in settings:
        listed = settings["added_tokens_decoder"].items()
        return settings, {int(index): _token(token, special=False) for index, token in listed}
    for key, value in _read(folder / "special_tokens_map.json").items():
        both = key == "extra_special_tokens" and isinstance(value, list)
        settings[key] = [*(settings.get(key) or ()), *value] if both else value
    special = {token.content for token in _special(settings, "extra_special_tokens")}
    older = _read(folder / "added_tokens.json").items()
    tokens = {index: _token(text, special=text in special) for text, index in older}
    return settings, tokens | tokenizer.get_added_tokens_decoder()


def _add_tokens(tokenizer: Tokenizer, settings: Json, listed: dict[int, AddedToken]) -> None:
    """A new token takes the next free id, whichever it was listed under."""
    present = set(map(repr, tokenizer.get_added_tokens_decoder().values()))
    new = [token for _, token in sorted(listed.items()) if repr(token) not in present]
    named = {token.content for token in _special(settings)}
    for token in new:
        token.special |= token.content in named
    known = {token.content for token in (*tokenizer.get_added_tokens_decoder().values(), *new)}
    extra = "extra" if "extra_special_tokens" in settings else "additional"
    others = _special(settings, f"{extra}_special_tokens")
    tokenizer.add_tokens(new + [token for token in others if token.content not in known])


def _special(settings: Json, listed_in: str = "") -> list[AddedToken]:
    """Lists the tokens that have a name, such as `eos_token`, and then those of a list."""
    named = dict.fromkeys(f"{kind}_token" for kind in NAMED) | settings
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= {f"{name}_token": token for name, token in extra.items()}
    tokens = [x for key, x in named.items() if key.endswith("_token") and isinstance(x, str | dict)]
    if isinstance(listed := settings.get(listed_in), list):
        tokens += listed
    return [_token(token) for token in tokens if token]


def _token(saved: str | Json, special: bool = True) -> AddedToken:
    options: Json = {"special": special} | ({"content": saved} if isinstance(saved, str) else saved)
    return AddedToken(**{name: options[name] for name in _OPTIONS if name in options})


def _read(file: Path) -> Json:
    return read_json(file) if file.is_file() else {}
