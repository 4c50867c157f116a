"""Gives the plain text that cuts are chosen and reported on: our own passages, or a corpus."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from random import Random

import numpy as np

from distill.data.reading.text import opened
from distill.formats.samples import ROW, Role, Sample, first_tokens
from distill.llamacpp import Model
from distill.util.errors import DistillError

_PIECE = 1000  # characters
_HELD_OUT = 6  # pieces to choose on, and at least as many to report on
_MOST_REPORTED = 32
_MOST_PIECES = 1 << 14
_LONGEST = 512  # tokens
_RECORDS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow"}


@dataclass(frozen=True)
class Texts:
    choosing: list[Sample]
    reporting: list[Sample]
    rest: list[str]  # A corpus has these left to calibrate and train on.


def own_passages(tokenizer: Model) -> Texts:
    passages = tomllib.loads((files("distill.data") / "passages.toml").read_text("utf-8"))
    choosing, reporting = (
        [as_sample(text, tokenizer) for text in passages[use]] for use in ("choosing", "reporting")
    )
    return Texts(choosing, reporting, [])


def read_corpus(path: Path, seed: int) -> list[str]:
    """Draws pieces from all over the file, in a random order."""
    if not path.is_file():
        raise DistillError(f"--text {path} is not a file. Give a file of plain text.")
    if Path(path.name.lower().removesuffix(".gz")).suffix in _RECORDS:
        raise DistillError(
            f"{path} holds records, and --text takes plain text. "
            "Save the text alone as a .txt file, or give prompts as --data."
        )
    rng = Random(seed)
    drawn: list[str] = []
    for number, piece in enumerate(_pieces(path)):
        if number < _MOST_PIECES:
            drawn.append(piece)
        elif (place := rng.randrange(number + 1)) < _MOST_PIECES:
            drawn[place] = piece
    drawn = list(dict.fromkeys(drawn))  # A piece that is held out must not be fitted too.
    if len(drawn) < 3:
        raise DistillError(
            f"{path} is too short to both fit and judge on. Give at least 4,000 characters."
        )
    rng.shuffle(drawn)
    return drawn


def split_corpus(pieces: list[str], tokenizer: Model) -> Texts:
    chosen = min(_HELD_OUT, len(pieces) // 3)
    held = chosen + min(max(chosen, len(pieces) // 10), _MOST_REPORTED)
    samples = [as_sample(piece, tokenizer) for piece in pieces[:held]]
    return Texts(first_tokens(samples[:chosen], 1536), samples[chosen:], pieces[held:])


def as_sample(text: str, tokenizer: Model) -> Sample:
    """Every token counts, and none has the teacher's distribution yet."""
    bos = tokenizer.vocabulary.added_bos
    tokens = [*([] if bos is None else [bos]), *tokenizer.tokenize(text)]
    tokens = tokens[: min(_LONGEST, tokenizer.trained_context)]
    sample = np.zeros(len(tokens), ROW)
    sample["token"] = tokens
    sample["role"] = Role.ANSWER
    return sample


def counted(samples: list[Sample]) -> int:
    """Counts the tokens that are predicted."""
    return sum(len(sample) - 1 for sample in samples)


def batches(samples: list[Sample]) -> list[list[int]]:
    """Gives their tokens in pieces that one pass can read. Each has its sample's first token."""
    return [
        [tokens[0], *tokens[start : start + _LONGEST - 1]]
        for tokens in (sample["token"].tolist() for sample in samples)
        for start in range(1, len(tokens), _LONGEST - 1)
    ]


def _pieces(path: Path) -> Iterator[str]:
    with opened(path) as text:
        while piece := text.read(_PIECE) + text.readline(_PIECE // 4):
            if len(piece.strip()) > _PIECE // 10:
                yield piece
