"""Measures drafts for a target and returns the report."""

import time
from dataclasses import dataclass
from pathlib import Path

from distill import machine
from distill.errors import DistillError
from distill.eval import figures, tuning
from distill.eval.drafters import Drafter
from distill.eval.drafters.lookup import LookupDrafter
from distill.eval.drafters.model import ModelDrafter
from distill.eval.figures import Report
from distill.eval.race import Contender, Race, Round
from distill.eval.sampling import Sampler
from distill.eval.verdict import commands
from distill.llamacpp import Context, Model, gpu_layers_for
from distill.machine import Placement
from distill.progress import progress
from distill.prompts import Prompt, fitting
from distill.template import Template

FORMAT = 1
LOOKUP = "lookup"

_FEWEST_ROUNDS = 2


@dataclass(frozen=True)
class Trial:
    """How to measure. Without `draft_max`, each draft gets the length that suits it."""

    max_tokens: int = 96
    temperature: float = 0.0
    draft_max: int | None = None
    context: int = 4096
    seed: int = 0

    def __post_init__(self) -> None:
        for flag, value, least, most in (
            ("--max-tokens", self.max_tokens, 2, 1 << 20),
            ("--temperature", self.temperature, 0, 100),
            ("--draft-max", 1 if self.draft_max is None else self.draft_max, 1, 64),
            ("--context", self.context, 32, 1 << 22),
            ("--seed", self.seed, 0, 2**63 - 1),
        ):
            if not least <= value <= most:
                raise DistillError(f"{flag} is {value}. Give a number from {least} to {most}.")


def measure(
    target: tuple[str, Path],
    drafts: dict[str, Path | None],
    prompts: list[Prompt],
    trial: Trial,
    placement: Placement,
    seconds: float | None = None,
) -> Report:
    """`drafts` maps names to GGUFs, or None for lookup. Prompts beyond `seconds` are left out."""
    began = time.monotonic()
    model = _load(target[1], placement, placement.gpu_layers)
    template, limit = Template(model), min(trial.context, model.trained_context)
    prompts = fitting(prompts, template, limit - trial.max_tokens)
    encoded = [template.encode(prompt.messages) for prompt in prompts]
    size = min(max(max(map(len, encoded)) + trial.max_tokens, 256), limit)
    context = Context(model, size, placement.thread_count)
    drafters = {name: _drafter(path, context, placement) for name, path in drafts.items()}
    contenders = _contenders(context, template, drafters, trial)
    race = Race(context, contenders, trial.max_tokens, trial.temperature, trial.seed)
    rounds: list[Round] = []
    with progress("eval") as advance:
        started = time.monotonic()
        allowed = None if seconds is None else max(seconds - (started - began), 1e-3)
        for number, (prompt, tokens) in enumerate(zip(prompts, encoded, strict=True)):
            spent = (time.monotonic() - started) / allowed if allowed else 0
            if number >= _FEWEST_ROUNDS and spent * (number + 0.5) / number > 1:
                break
            advance(max(number / len(prompts), spent), f"{number} prompts")
            rounds.append(race.run_round(number, tokens, prompt.category, redo=spent < 0.8))
        advance(1, f"{len(rounds)} prompts")
    results = [
        figures.draft_figures(rounds, index, contender, trial.temperature == 0)
        | {"commands": commands(target[1], drafts[contender.name], contender.length)}
        for index, contender in enumerate(contenders)
    ]
    return {
        "format": FORMAT,
        "target": target[0],
        "prompts": len(rounds),
        "max_tokens": trial.max_tokens,
        "temperature": trial.temperature,
        "machine": {
            "cpu": machine.describe(),
            "threads": placement.thread_count,
            "gpu_layers": model.gpu_layers,
            "steal": max(r.steal for r in rounds),
        },
        "plain": figures.plain_figures(rounds),
        "drafts": results,
        "best": figures.best_draft(results),
    }


def _load(path: Path, placement: Placement, gpu_layers: int | None) -> Model:
    model = Model(path, gpu_layers=gpu_layers_for(placement.device, gpu_layers))
    model.require_rollback()
    return model


def _drafter(path: Path | None, target: Context, placement: Placement) -> Drafter:
    if path is None:
        return LookupDrafter(target.model.vocab_size)
    model = _load(path, placement, placement.draft_gpu_layers)
    return ModelDrafter(
        Context(model, target.size, placement.thread_count), target.model.vocab_size
    )


def _contenders(
    target: Context, template: Template, drafters: dict[str, Drafter], trial: Trial
) -> list[Contender]:
    """Also the warm-up: it touches every model's weights before anything is timed."""
    prompt = template.encode([{"role": "user", "content": tuning.WARM_UP}])[-target.size // 2 :]
    costs = tuning.verify_costs(target, prompt)
    contenders = []
    for name, drafter in drafters.items():
        sampler = Sampler(trial.temperature, trial.seed)
        drafter.read(prompt)
        length = trial.draft_max or tuning.best_length(target, prompt, drafter, sampler, *costs)
        contenders.append(Contender(name, drafter, length))
    return contenders
