"""The fourth stage quantises the student in several ways, and keeps the fastest as `draft.gguf`.

A donor is transplanted for that file, and is kept beside it in its own tokens if that is faster.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from distill.compute.device import release_memory
from distill.engine.drafting import drafters_for
from distill.engine.drafts import load
from distill.eval import audition
from distill.export.convert import convert, tensor_types
from distill.export.tokenizer import TOKENS, tokenizer_of, vocabulary_keys
from distill.export.trimming import common_tokens
from distill.formats.run import Exported, QuantTrial, RunState
from distill.formats.rundir import DRAFT, FASTEST, remove_checkpoint
from distill.formats.samples import Sample, first_tokens, token_uses
from distill.llamacpp import Model
from distill.methods.align.donor.own_tokens import translated_uses
from distill.models.fingerprint import model_fingerprint
from distill.models.locating import short_name
from distill.pipeline.job import Job
from distill.pipeline.rounding import Rounded, round_into
from distill.planner.quant_options import QuantOption, quant_options
from distill.util.files import atomic, remove, scratch_folder
from distill.util.machine import free_memory
from distill.util.progress import progress
from distill.util.timed_choices import remembered

_JUDGED = 1500, 8000  # The options are compared on between so many tokens of held-out text.
_WORTH_IT = 1.01  # A rougher option must gain this much, since timings are noisy.


def export(job: Job, state: RunState, rounding_seconds: float) -> Exported:
    config = job.config
    with scratch_folder(config.folder) as scratch:
        rounded = None
        if job.plan.rounded:
            rounded = round_into(scratch / "rounded", job, state, rounding_seconds)
            release_memory()
        writer = _Writer(job, state, rounded)
        options = quant_options(job.candidate, config.quant, free_memory(), bool(rounded))
        if config.loads_target:
            if job.own_tokens(state):
                options += [replace(option, own_vocabulary=True) for option in options]
            found = _search(job, options, writer)
        else:
            option = options[-1] if rounded and not config.quant else options[0]
            writer.write(option, config.folder / DRAFT)
            found = _trial(option).to_json() | {"tried": []}
    remove_checkpoint(config.folder)
    for number in range(len(state.rounds)):
        remove(config.folder / f"start-{number + 1}")
    found |= {"rounding": rounded.result} if rounded else {}
    return Exported(types=tensor_types(config.folder / DRAFT), **found)


class _Writer:
    def __init__(self, job: Job, state: RunState, rounded: Rounded | None) -> None:
        assert state.stages.prune
        config = job.config
        self._job = job
        self._rounded = rounded
        self._f16_layers = job.candidate.method.f16_layers(state.stages.prune)
        self._keys = vocabulary_keys(job.target if config.loads_target else job.tokenizer_source)
        self._name = f"Draft for {short_name(config.teacher.name)}"

    def write(self, option: QuantOption, path: Path) -> None:
        own = option.own_vocabulary
        keys = vocabulary_keys(self._job.candidate.source.path) if own else self._keys
        tokens = []
        if option.head_tokens:
            tokens = common_tokens(keys, option.head_tokens, self._own_uses if own else self._uses)
        rounded = self._rounded if option.rounded else None
        convert(
            rounded.folder if rounded else self._job.config.folder / "student",
            path,
            option.body,
            family=self._job.candidate.method.family,
            match=keys,
            name=self._name,
            head=option.head,
            f16_layers=self._f16_layers,
            head_tokens=tokens,
            types=rounded.types if rounded else None,
            advise=False,
        )

    @cached_property
    def _uses(self) -> np.ndarray:
        return token_uses(self._job.cache().split()[0], len(self._keys[TOKENS].value))

    @cached_property
    def _own_uses(self) -> np.ndarray:
        donor = tokenizer_of(self._job.candidate.source.path)
        return translated_uses(self._uses, self._job.tokenizer(), donor)


def _search(job: Job, options: list[QuantOption], writer: _Writer) -> dict[str, Any]:
    """Times and scores each option, and moves the best into the run's folder."""
    folder = job.config.folder
    placement = job.config.placement
    model = placement.load(job.target, drafts=len(options) * job.candidate.shape.parameters)
    samples = _judged_text(job, model)
    target = audition.context_for(model, samples, placement.threads)
    with scratch_folder(folder) as scratch, progress("export") as advance:
        drafters = []
        for number, option in enumerate(options):
            advance(number / len(options) / 2, f"{option.body.name}, head {option.head.name}")
            writer.write(option, scratch / f"{number}.gguf")
            draft = load(scratch / f"{number}.gguf", placement.draft_gpu_layers)
            drafters += drafters_for(draft, [target], placement.threads, scratch)
        advance(0.5, "measuring each")
        agreements, timings = audition.score(target, drafters, samples)
        del drafters, draft
        tried: list[QuantTrial] = []
        scores = []
        for option, cost, agreement in zip(options, timings.drafts, agreements, strict=True):
            speedup = timings.speedup(cost, agreement)
            scores.append(speedup if tried else speedup * _WORTH_IT)
            tried.append(_trial(option, cost=cost, agreement=agreement, speedup=speedup))
        models = map(model_fingerprint, (folder / "student", job.target))
        question = ["packing", *models, placement.conditions(), job.cache_key]

        def keep_best(count: int, name: str) -> QuantTrial:
            keys = [option.key for option in options[:count]]
            best = remembered(question, keys, lambda: int(np.argmax(scores[:count])))
            if name == DRAFT or options[best].own_vocabulary:
                with atomic(folder / name) as result:
                    (scratch / f"{best}.gguf").replace(result)
            return tried[best]

        best = keep_best(sum(not option.own_vocabulary for option in options), DRAFT)
        found = best.to_json() | {"tried": tried}
        if job.donor and (fastest := keep_best(len(options), FASTEST)).own_vocabulary:
            found["fastest"] = fastest
        elif job.donor:  # An earlier round may have left one.
            remove(folder / FASTEST)
        advance(1, f"{best.body}, head {best.head}")
    return found


def _judged_text(job: Job, target: Model) -> list[Sample]:
    """With donors, the audition has already written text on prompts like a user's."""
    config = job.config
    if job.donor and not (len(job.data.training) or job.data.recordings):
        return audition.answers(target, config.placement.threads, config.thinking)
    judged = int(np.clip(config.seconds or (config.tokens or 0) / 50, *_JUDGED))
    return first_tokens(job.cache().split()[1], judged)


def _trial(option: QuantOption, **figures: Any) -> QuantTrial:
    own = {flag: True for flag in ("own_vocabulary", "rounded") if getattr(option, flag)}
    fields = {"body": option.body.name, "head": option.head.name, "head_tokens": option.head_tokens}
    return QuantTrial.model_validate(fields | own | figures)
