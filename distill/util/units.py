"""Reads and shows sizes, counts and durations as people write them."""

import math
import re
from contextlib import suppress

from pydantic import ByteSize, TypeAdapter, ValidationError

from distill.util.errors import DistillError

_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_SECONDS: dict[str, float] = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class _Bytes(ByteSize):
    """It takes 2g for 2GiB too. pydantic's own pattern would read "1,5GB" as one byte."""

    byte_sizes = ByteSize.byte_sizes | {unit: ByteSize.byte_sizes[f"{unit}ib"] for unit in "kmgt"}
    byte_string_re = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*$", re.IGNORECASE)


def _parse(text: str | float, units: dict[str, float], what: str, examples: str) -> float:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*([a-z%]*)", str(text).strip().lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise DistillError(f"{text!r} is not a {what}. Write one above zero, like {examples}.")
    return float(match[1]) * units[match[2]]


def parse_size(text: str | int, whole: int) -> int:
    """Reads a parameter count. A percentage is taken of `whole`."""
    return round(_parse(text, {**_COUNTS, "%": whole / 100}, "size", "7b, 135M or 25%"))


def is_bytes(size: str | int) -> bool:
    """Tells 12GB or 500MiB from a count of parameters, such as 7b."""
    return bool(re.search(r"[kmgt]i?b$|g$", str(size).strip().lower()))


def parse_count(text: str | int) -> int:
    if (count := round(_parse(text, _COUNTS, "count", "200k or 2M"))) < 1:
        raise DistillError(f"{text!r} is less than one. Write a count like 200k or 2M.")
    return count


def parse_bytes(text: str | int) -> int:
    """A number is so many bytes. A text needs a unit, since "10" is rarely meant as 10 bytes."""
    has_unit = isinstance(text, int) or _Bytes.byte_string_re.match(str(text))
    with suppress(ValidationError):
        if has_unit and (size := TypeAdapter(_Bytes).validate_python(text)) > 0:
            return int(size)
    raise DistillError(
        f"{text!r} is not a size with a unit. Write one above zero, like 500MB or 2GiB."
    )


def parse_duration(text: str | float) -> float:
    return _parse(text, _SECONDS, "duration", "90s, 30m or 2h")


def show_count(count: float) -> str:
    for suffix, unit in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= unit:
            return f"{count / unit:.1f}".removesuffix(".0") + suffix
    return f"{count:.0f}"


def show_rate(rate: float) -> str:
    """However low it is, it never reads as zero."""
    return (
        show_count(rate) if rate >= 1000 else f"{rate:.{max(1, 1 - math.floor(math.log10(rate)))}f}"
    )


def show_bytes(count: float) -> str:
    if 0 < count < 2**20:
        return f"{math.ceil(count / 2**10)} KiB"
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def show_shares(shares: dict[str, float]) -> str:
    return ", ".join(f"{share:.0%} {name}" for name, share in shares.items())


def show_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def show_budget(seconds: float) -> str:
    """Gives whole hours or days, as `parse_duration` reads them."""
    return f"{seconds / 3600:.0f}h" if seconds % 86400 else f"{seconds / 86400:.0f}d"
