"""Measures drafts for a target and returns the report."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distill.data.prompts import Prompt, fitting
from distill.decode.cost import best_length, break_even, ceiling
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.proposers import LONGEST_DRAFT
from distill.decode.sampling import Sampler
from distill.decode.timing import ROOM, time_steps
from distill.engine.drafting import Speculating
from distill.engine.drafts import SELF, DraftSource, kind_of, spec_type
from distill.eval import figures
from distill.eval.race import Contender, Race, Round, answer
from distill.eval.report.verdict import commands
from distill.eval.stock_estimate import LONGEST, batch_seconds, draft_seconds
from distill.formats.record import Json
from distill.formats.report import FORMAT, DraftReport, MeasuredMachine, Report
from distill.llamacpp import Model, Placement, Slot, open_slot
from distill.llamacpp.contexts.passes import alone
from distill.methods.head import Draft
from distill.methods.mtp import OwnHead
from distill.templates.template import Template
from distill.util import machine
from distill.util.errors import DistillError
from distill.util.progress import progress

_FEWEST_ROUNDS = 4
_WANTED_ROUNDS = 8
_SHORTEST_ANSWER = 24
_WARM_UP = (
    "Here is a packing list: a warm coat, two pairs of socks, a torch, a map of the coast. "
    "Write it out again as a list, and say why each thing is useful."
)
_WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class EvalConfig:
    """Says how to measure. Without `draft_max`, the controller chooses what to draft."""

    max_tokens: int = 96
    temperature: float = 0.0
    draft_max: int | None = None
    context: int = 4096
    seed: int = 0
    thinking: bool | None = None

    def __post_init__(self) -> None:
        for flag, value, least, most in (
            ("--max-tokens", self.max_tokens, 2, 1 << 20),
            ("--temperature", self.temperature, 0, 100),
            ("--draft-max", 1 if self.draft_max is None else self.draft_max, 1, LONGEST_DRAFT),
            ("--context", self.context, 32, 1 << 22),
            ("--seed", self.seed, 0, 2**63 - 1),
        ):
            if not least <= value <= most:
                raise DistillError(f"{flag} is {value}. Give a number from {least} to {most}.")


def measure(
    target: tuple[str, Path],
    drafts: dict[str, DraftSource],
    prompts: list[Prompt],
    config: EvalConfig,
    placement: Placement,
    seconds: float | None = None,
    compared: Sequence[str] = (),
) -> Report:
    """`drafts` are by name. To fit `seconds`, it measures less.

    The report has the gain of the first that is `compared` over the fastest of the others.
    """
    began = time.monotonic()
    beside = sum(source.bytes_beside(target[1]) for source in drafts.values())
    mtp = any(source.is_own_head for source in drafts.values())
    model = placement.load(target[1], config.context, beside, mtp=mtp)
    model.require_causal()
    template = Template(model, config.thinking)
    limit = min(config.context, model.trained_context)
    prompts = fitting(prompts, template, limit - config.max_tokens)
    encoded = [prompt.tokens(template) for prompt in prompts]
    size = min(max(max(map(len, encoded)) + config.max_tokens, 256), limit)
    threads = placement.threads
    stock_verify = batch_seconds(model, threads, LONGEST + 1)
    has_head = any(source.is_head for source in drafts.values())
    context = open_slot(model, size, threads, shows_layers=has_head)
    models = {name: source.load_for(model, threads) for name, source in drafts.items()}
    kinds = {n: SELF if drafts[n].origin == SELF else kind_of(m, model) for n, m in models.items()}
    loaded = [Speculating.of(draft, [context], threads) for draft in models.values()]
    lookup = LookupDrafter(model.vocab_size)
    contenders = [Contender(d.models[0] if d.models else lookup, d) for d in loaded]
    _warm_up(context, template, contenders, config)
    context.rewind(max(min(len(context.tokens), context.size - ROOM), 1))
    timings = time_steps(context, [contender.drafter for contender in contenders])
    specs = {name: spec_type(kind, model.file.architecture) for name, kind in kinds.items()}
    stock_steps = {
        name: draft_seconds(draft, threads, share * stock_verify[0])
        for (name, draft), share in zip(models.items(), timings.drafts, strict=True)
        if draft and specs[name]
    }
    if seconds is not None:
        steps = (seconds - (time.monotonic() - began)) / timings.step
        config = _shortened(config, steps, min(len(prompts), _WANTED_ROUNDS), len(drafts))
    race = Race(
        context, contenders, config.max_tokens, config.temperature, config.seed, config.draft_max
    )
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
    modes = config.thinking, template.thinks
    results = []
    for index, (name, source) in enumerate(drafts.items()):
        found = figures.draft_figures(rounds, index, config.temperature == 0)
        length, estimate = best_length(stock_verify, stock_steps.get(name, 0), found.agreement)
        result = DraftReport(
            **dict(found),
            name=name,
            kind=kinds[name],
            draft_max=config.draft_max,
            llama_server_estimate=estimate if name in stock_steps else None,
            cost=timings.drafts[index],
            weight_bytes=_own_bytes(models[name]),
            break_even=break_even(timings.verify, timings.drafts[index], config.draft_max),
            commands=commands(
                target[1],
                source.origin,
                specs[name],
                config.draft_max,
                length,
                modes,
                placement.wanted,
            ),
        )
        results.append(result)
    thinking = template.thinks if config.thinking is None else config.thinking
    chosen: Json = {} if thinking is None else {"thinking": thinking}
    if compared:
        own, *starts = map(list(drafts).index, compared)
        chosen["gain"] = figures.gain(rounds, results, own, starts)
    best = figures.best_draft(results)
    return Report(
        **chosen,
        format=FORMAT,
        target=target[0],
        prompts=len(rounds),
        max_tokens=config.max_tokens,
        temperature=config.temperature,
        machine=MeasuredMachine(
            cpu=machine.describe(),
            threads=threads,
            kernel=model.store.kind if model.store else None,
            gpu_layers=model.gpu_layers,
            verify=timings.verify,
            ceiling=ceiling(timings.verify),
            steal=max(r.steal for r in rounds),
        ),
        plain=figures.plain_figures(rounds),
        drafts=results,
        best=best,
        leads=figures.leads(rounds, list(drafts), best),
    )


def _own_bytes(draft: Draft | None) -> int:
    if not draft or (isinstance(draft, Model) and draft.shares_weights):
        return 0
    if isinstance(draft, OwnHead):  # Its tables are the target's.
        return sum(t.data.nbytes for name, t in draft.file.tensors.items() if "blk." in name)
    return sum(tensor.data.nbytes for tensor in draft.file.tensors.values())


def _shortened(config: EvalConfig, steps: float, prompts: int, drafts: int) -> EvalConfig:
    """In the time of so many plain steps, more prompts say more than longer answers do."""
    tokens = int(steps / prompts / (2 + drafts))  # plain decoding, and about as much for scoring
    return replace(config, max_tokens=min(max(tokens, _SHORTEST_ANSWER), config.max_tokens))


def _warm_up(
    target: Slot, template: Template, contenders: list[Contender], config: EvalConfig
) -> None:
    """Touches every model's weights before anything is timed, on a prompt that is not measured."""
    prompt = template.encode([{"role": "user", "content": _WARM_UP}])[-target.size // 2 :]
    for contender in contenders:
        alone(contender.drafter.read(prompt))
        sampler = Sampler(config.temperature, config.seed)
        answer(target, prompt, _WARM_UP_TOKENS, sampler, contender.drafting, config.draft_max)
