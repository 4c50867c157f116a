"""Turns a race's rounds into the report's figures."""

from collections.abc import Callable

import numpy as np

from distill.decode.speculation import Speculation
from distill.eval.race import Answer, Lap, Round
from distill.formats.report import DraftReport, Figures, Flip, Gain, PlainFigures, RaceFigures

_SHORTEST_LOOP = 32


def plain_figures(rounds: list[Round]) -> PlainFigures:
    tokens, seconds = _tally([r.plain for r in rounds]).sum(0)
    return PlainFigures(
        tokens_per_second=_share(tokens, seconds),
        tokens=int(tokens),
        prompt_tokens=sum(r.prompt_tokens for r in rounds),
        prompt_seconds=sum(r.prompt_seconds + r.plain.counts.prompt_seconds for r in rounds),
        looping_answers=sum(loops(r.plain.tokens) for r in rounds),
    )


def draft_figures(rounds: list[Round], index: int, greedy: bool) -> RaceFigures:
    laps = [r.laps[index] for r in rounds]
    counts = _counts(laps)
    return RaceFigures(
        **dict(_core(rounds, index, greedy)),
        model_share=_share(counts.model_steps, counts.steps),
        prompt_seconds=counts.prompt_seconds + sum(r.prompt_seconds for r in rounds),
        acceptance_by_position=[
            counts.accepted_at[depth] / steps for depth, steps in sorted(counts.drafted_at.items())
        ],
        flips=[
            Flip(prompt=number, position=lap.flip[0], logit_gap=lap.flip[1])
            for number, lap in enumerate(laps)
            if lap.flip
        ],
        by_category={
            name: _core([r for r in rounds if r.category == name], index, greedy)
            for name in dict.fromkeys(r.category for r in rounds)
        },
    )


def best_draft(drafts: list[DraftReport]) -> str | None:
    """Names the fastest that beats plain decoding beyond the noise, which one prompt can't show."""
    winners = [d for d in drafts if d.prompts > 1 and d.speedup_ci95[0] > 1]
    return max(winners, key=lambda draft: draft.speedup).name if winners else None


def leads(rounds: list[Round], names: list[str], best: str | None) -> dict[str, list[float]]:
    """Gives intervals of the best draft's speed over each other's, paired prompt by prompt."""
    if best is None:
        return {}
    tallies = {name: _tally([r.laps[n].answer for r in rounds]) for n, name in enumerate(names)}
    leader = tallies.pop(best)
    return {name: interval(np.hstack([leader, own]), _ratio) for name, own in tallies.items()}


def gain(rounds: list[Round], drafts: list[DraftReport], own: int, starts: list[int]) -> Gain:
    """Compares the draft of this number with the fastest of the `starts`."""
    start = max(starts, key=lambda number: drafts[number].speedup)
    timing = np.hstack([_tally([r.laps[n].answer for r in rounds]) for n in (own, start)])
    return Gain(
        start=drafts[start].name,
        prompts=len(rounds),
        ratio=_ratio(timing.sum(0)),
        ratio_ci95=interval(timing, _ratio),
        agreement=drafts[own].agreement,
        start_agreement=drafts[start].agreement,
    )


def loops(tokens: list[int]) -> bool:
    """Says whether an answer ends in one phrase over and over, which flatters any draft."""
    for period in range(1, len(tokens) // 3 + 1):
        span = max(3 * period, _SHORTEST_LOOP)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return True
    return False


def interval(rows: np.ndarray, statistic: Callable[[np.ndarray], float]) -> list[float]:
    """Gives a 95% jackknife interval over prompts, for a statistic of their column sums."""
    count = len(rows)
    total = rows.sum(0)
    centre = statistic(total)
    if count < 2:
        return [centre, centre]
    error = np.std([statistic(total - row) for row in rows]) * np.sqrt(count - 1)
    freedom = count - 1
    student_t = {1: 12.71, 2: 4.30, 3: 3.18}.get(freedom, 1.96 + 2.37 / freedom + 3.4 / freedom**2)
    return [max(float(centre - student_t * error), 0.0), float(centre + student_t * error)]


def _core(rounds: list[Round], index: int, greedy: bool) -> Figures:
    laps = [r.laps[index] for r in rounds]
    counts = _counts(laps)
    timing = np.hstack([_tally([lap.answer for lap in laps]), _tally([r.plain for r in rounds])])
    agreed = np.array([(lap.agreement.sum(), len(lap.agreement)) for lap in laps], float)

    return Figures(
        prompts=len(rounds),
        agreement=_share(*agreed.sum(0)),
        agreement_ci95=[min(x, 1.0) for x in interval(agreed, lambda sums: _share(*sums))],
        acceptance=counts.acceptance,
        tokens_per_step=counts.tokens_per_step,
        tokens_per_second=counts.tokens_per_second,
        speedup=_ratio(timing.sum(0)),
        speedup_ci95=interval(timing, _ratio),
        identical=float(np.mean([lap.flip is None for lap in laps])) if greedy else None,
    )


def _counts(laps: list[Lap]) -> Speculation:
    return sum((lap.answer.counts for lap in laps), Speculation())


def _tally(answers: list[Answer]) -> np.ndarray:
    """Gives each answer's tokens and seconds after its first token, as [answers, 2]."""
    return np.array([(answer.counts.tokens, answer.counts.seconds) for answer in answers], float)


def _ratio(sums: np.ndarray) -> float:
    """Takes the tokens and seconds of two contenders, and gives the ratio of their speeds."""
    return _share(_share(*sums[:2]), _share(*sums[2:]))


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
