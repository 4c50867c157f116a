"""Makes small tasks whose answers can be checked by value. A cut loses these skills first.

Each begins the answer, so that a base model and a talkative one both come to the point.
"""

import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from distill.eval.comparing.expressions import value_of

_EACH = 16
_SIGNS = {"+": (100, 999), "-": (100, 999), "*": (3, 19)}
_WORDS = [
    "anchor",
    "barley",
    "candle",
    "dolphin",
    "ember",
    "falcon",
    "garnet",
    "harbor",
    "island",
    "jacket",
    "kettle",
    "lantern",
    "meadow",
    "nickel",
    "orchard",
    "pepper",
    "quarry",
    "ribbon",
    "saddle",
    "timber",
    "umbrella",
    "velvet",
    "walnut",
    "yellow",
]
# Each has its signature, what it returns, and that as an expression.
_FUNCTIONS = (
    ("area(width, height)", "the area of a rectangle", "width * height"),
    ("perimeter(width, height)", "the perimeter of a rectangle", "2 * (width + height)"),
    ("is_odd(n)", "whether n is odd", "n % 2 == 1"),
    ("cube(n)", "the cube of n", "n**3"),
    ("distance(a, b)", "the absolute difference of two numbers", "abs(a - b)"),
    ("largest(a, b, c)", "the largest of three numbers", "max(a, b, c)"),
    ("mean(items)", "the average of a list of numbers", "sum(items) / len(items)"),
    ("last(items)", "the last item of a list", "items[-1]"),
    ("backwards(items)", "a list in reverse order, by slicing", "items[::-1]"),
    ("spread(items)", "the largest item of a list minus the smallest", "max(items) - min(items)"),
    ("last_digit(n)", "the last decimal digit of a positive integer", "n % 10"),
    ("seconds(hours, minutes)", "that time in seconds", "3600 * hours + 60 * minutes"),
    ("fahrenheit(celsius)", "that temperature in Fahrenheit", "celsius * 9 / 5 + 32"),
    ("triangle(n)", "the sum of 1 to n, by its closed formula", "n * (n + 1) // 2"),
    ("without_first(items)", "a list without its first item", "items[1:]"),
    ("is_multiple(a, b)", "whether a is a multiple of b", "a % b == 0"),
)


@dataclass(frozen=True)
class Task:
    kind: str
    question: str
    opening: str  # of the answer
    is_right: Callable[[str], bool]  # It is given the rest of the answer's line.


def tasks() -> list[Task]:
    rng = Random(0)
    return [*_sums(rng), *_copies(rng), *_functions()]


def _sums(rng: Random) -> Iterator[Task]:
    for sign in [*_SIGNS] * (_EACH // len(_SIGNS)) + ["+"]:
        less, more = sorted(rng.randint(*_SIGNS[sign]) for _ in range(2))
        text = f"{more} {sign} {less}"
        yield Task("sums", f"What is {text}?", f"{text} =", partial(_is_number, value_of(text, {})))


def _copies(rng: Random) -> Iterator[Task]:
    for number in range(_EACH):
        code = "".join(rng.choices(string.ascii_uppercase + string.digits, k=12))
        text = code if number % 2 else " ".join(rng.sample(_WORDS, 8))
        question = f"The password is: {text}\nRepeat the password exactly."
        yield Task("copies", question, "The password is:", partial(_is_copy, text))


def _functions() -> Iterator[Task]:
    for signature, result, expression in _FUNCTIONS:
        question = f"Write a Python function {signature} that returns {result}. Use one line."
        names = re.findall(r"\w+", signature)[1:]
        opening = f"```python\ndef {signature}:\n    return"
        yield Task("functions", question, opening, partial(_is_function, names, expression))


def _is_number(wanted: int, answer: str) -> bool:
    number = re.match(r"[\s*$]*(-?\d[\d,]{0,20})(?!\.?\d)", answer)
    return bool(number and int(number[1].replace(",", "")) == wanted)


def _is_copy(wanted: str, answer: str) -> bool:
    return answer.strip(string.punctuation + string.whitespace) == wanted


def _is_function(names: list[str], wanted: str, answer: str) -> bool:
    rng = Random(0)
    for _ in range(40):
        given = {n: rng.sample(range(50), 5) if n == "items" else rng.randint(1, 24) for n in names}
        if not _is_near(value_of(answer, given), value_of(wanted, given)):
            return False
    return True


def _is_near(value: Any, wanted: Any) -> bool:
    if isinstance(value, int | float) and isinstance(wanted, int | float):
        return abs(value - wanted) < 1e-6
    return bool(value == wanted)
