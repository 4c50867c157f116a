"""How well a draft should agree once it is made. Rules of thumb, from a few SmolLM2 runs."""

from math import log

from distill.families.shape import Shape
from distill.planner.candidates import Candidate

_LOSS_AT_4_BITS = {"eagle3": 0.005, "medusa": 0.005, "align": 0.04, "prune": 0.03}


def off_the_shelf(teacher: Shape, sibling: Shape) -> float:
    return 0.81 + 0.03 * log(sibling.parameters / teacher.parameters)


def agreement(candidate: Candidate, teacher: Shape, tokens: int, quant: str) -> float:
    """After `tokens` of the teacher's text."""
    source, text = candidate.source.shape, log(max(tokens, 1000) / 100_000)
    if candidate.method == "eagle3":
        expected = min(0.41 + 0.045 * text, 0.8)
    elif candidate.method == "medusa":
        expected = min(0.4 + 0.04 * text, 0.65)
    elif candidate.heals:
        expected = min(0.48 + 0.02 * text, 0.7)
    else:
        # A small sibling has less to spare, and a short run adds nothing to its agreement.
        whole, harm = (0.9, 0.36) if source == teacher else (off_the_shelf(teacher, source), 0.72)
        kept = (candidate.shape.parameters - candidate.shape.outer_parameters) / (
            source.parameters - source.outer_parameters
        )
        expected = whole * kept ** (harm * 0.87**text)
    few_bits = quant[0] == "Q" and quant[1] < "5"
    return max(expected - few_bits * _LOSS_AT_4_BITS[candidate.method], 0.05)
