"""Lays out what a cut can still do, beside its teacher and a smaller quantisation."""

import shlex

from distill.eval.report.tables import Rows
from distill.formats.pruning import Comparison, Sheet
from distill.util.units import show_bytes, show_count, show_rate

_REQUANTISED = (
    " The smaller quantisation is made from the teacher's GGUF, with no importance matrix, so a "
    "published one may well do better."
)
PUBLIC = ("prose", "code", "chat")  # These kinds of text are not the user's.


def named(comparison: Comparison) -> dict[str, Sheet]:
    sheets = {"the teacher": comparison.teacher, "the cut": comparison.cut}
    return sheets | ({f"all of it at {rival.quant}": rival} if (rival := comparison.rival) else {})


def overview(comparison: Comparison) -> Rows:
    sheets = named(comparison)
    speeds = ["tokens a second", "reading a prompt"]
    return [
        ["model", "size", "parameters", *speeds, *comparison.teacher.tasks],
        *(
            [
                name,
                f"{show_bytes(sheet.bytes)} ({sheet.quant})",
                show_count(sheet.parameters),
                *map(show_rate, (sheet.tokens_per_second, sheet.prompt_tokens_per_second)),
                *(f"{right} of {count}" for right, count in sheet.tasks.values()),
            ]
            for name, sheet in sheets.items()
        ),
    ]


def texts_table(comparison: Comparison, *, public: bool = False) -> Rows:
    rows = [["text", "model", "perplexity", "KL", "top-1 agreement"]]
    for kind, whole in comparison.teacher.texts.items():
        for name, sheet in named(comparison).items() if kind in PUBLIC or not public else ():
            score = sheet.texts[kind]
            is_teacher = sheet is comparison.teacher
            title = f"{kind}, {whole.tokens:,} tokens" if is_teacher else ""
            figures = [
                _within(score.perplexity, score.perplexity_ci95, ",.2f"),
                "" if is_teacher else _within(score.kl, score.kl_ci95, ".3f"),
                "" if is_teacher else _within(score.agreement, score.agreement_ci95, ".3f"),
            ]
            rows.append([title, name, *figures])
    return rows


def conditions(comparison: Comparison) -> str:
    return (
        "Intervals are 95%, over passages. Chat is the teacher's own greedy answers. The speeds "
        f"are of plain decoding, one model after another, on {comparison.machine}."
    ) + _REQUANTISED * bool(comparison.rival)


def verdict(comparison: Comparison, teacher: str) -> list[str]:
    """A line to paste starts with two spaces."""
    cut, rival = comparison.cut, comparison.rival
    if not rival:
        return ["No quantisation of the whole model was found that is as small as this cut."]
    own, other = (sheet.texts["all"] for sheet in (cut, rival))
    figures = (
        f"The whole model at {rival.quant} takes {show_bytes(rival.bytes)}, and has a KL of "
        f"{other.kl:.3f} where the cut has {own.kl:.3f}. It decodes at "
        f"{rival.tokens_per_second / cut.tokens_per_second:.2f} times the cut's speed."
    )
    if own.kl_ci95[1] < other.kl_ci95[0]:
        return [f"The cut beats a smaller quantisation. {figures}"]
    if other.kl_ci95[1] >= own.kl_ci95[0]:
        return [f"The cut and a smaller quantisation are too close to tell apart. {figures}"]
    words = ["distill", "export", teacher, "--quant", rival.quant, "--out", f"{rival.quant}.gguf"]
    return [
        f"A smaller quantisation beats this cut. {figures} Make it with:",
        f"  {shlex.join(words)}",
    ]


def _within(value: float, bounds: list[float], form: str) -> str:
    return f"{value:{form}} ({bounds[0]:{form}} to {bounds[1]:{form}})"
