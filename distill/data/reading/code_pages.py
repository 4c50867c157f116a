"""Refuses a file whose code page is in doubt.

A detector goes by frequencies, and takes even a long Hungarian file for a Western one. So its guess
stands only if no other code page spells the file, differently, in the alphabet of one language.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from distill.util.errors import DistillError

_PUNCTUATION = {*"‘’“”„«»–—…€°\xa0"}  # noqa: RUF001
_WESTERN = ("àâçéèêëîïôœùûü", "äöüß", "áéíñóúü", "àáâãçéêíóôõú", "àèéìòù", "åäæéöø")
_CENTRAL = ("áéíóöőúüű", "ąćęłńóśźż", "áäčďéěíĺľňóôřšťúůýž", "čćđšž", "ăâîşţ")
_ALPHABETS = {
    "cp1252": [f"{a}{a.upper()}£¥§©®±²³µ·¼½¾×¡¿ºª™•" for a in _WESTERN],  # noqa: RUF001
    "cp1250": [f"{a}{a.upper()}".replace("Ł", "") for a in _CENTRAL],  # The West has £ there.
    "cp1254": ["âçğıîöşüûÇĞİÖŞÜ"],
    "cp1257": ["ąčęėįšųūžČĖĮŠŽ", "āčēģīķļņšūžĀČĒŠŽ"],
    "macintosh": ["àâçéèêëîïôœùûÀÇÉ", "äöüßéÄÖÜ", "áéíñóúüÁÉÚ¡¿", "àáâãçéêíóôõúÉ", "àèéìòù"],
}


def require_no_doubt(lines: Iterable[bytes], guess: str, path: Path) -> None:
    """`lines` are those that are not ASCII."""
    examples: dict[int, bytes] = {}  # each byte beyond ASCII, with what stands around it
    for line in lines:
        with suppress(UnicodeDecodeError):
            raise DistillError(
                f"{path} is partly UTF-8, as in {line.decode().strip()[:60]!r}, and partly not. "
                "Save each of the files that it was joined from as UTF-8."
            )
        for byte in {*line}.difference(range(128), examples):
            examples[byte] = line[max(line.index(byte) - 20, 0) :][:40].strip()
    used = bytes(examples)
    guessed = used.decode(guess, "replace")
    if {*guessed} <= _PUNCTUATION:
        return
    for other, alphabets in _ALPHABETS.items():
        spelt = used.decode(other, "replace")
        if spelt != guessed and any({*spelt} <= _PUNCTUATION.union(a) for a in alphabets):
            example = next(examples[b] for b, x, y in zip_longest(used, spelt, guessed) if x != y)
            ways = (f"{example.decode(name, 'replace')!r} in {name}" for name in (guess, other))
            raise DistillError(
                f"{path} is not UTF-8, and its code page is in doubt: it has {' or '.join(ways)}. "
                'Save it as UTF-8 (in Excel, "CSV UTF-8"), or convert it: iconv -f NAME -t utf-8'
            )
