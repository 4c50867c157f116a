"""The fourth stage quantises the student in several ways, and keeps the fastest as `draft.gguf`.

A donor is transplanted for that file, and is kept beside it in its own tokens if that is faster.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from distill.compute.device import release_memory
from distill.decode.cost import fastest
from distill.engine.drafting import drafters_for
from distill.engine.drafts import load
from distill.eval import audition
from distill.export.convert import convert, tensor_types
from distill.export.tokenizer import TOKENS, tokenizer_of, vocabulary_keys
from distill.export.trimming import common_tokens
from distill.formats.gguf_file import GGUFFile
from distill.formats.run import Exported, QuantTrial, RunState
from distill.formats.rundir import DRAFT, FASTEST, is_run, remove_checkpoint, run_draft
from distill.formats.samples import Sample, first_tokens, token_uses
from distill.llamacpp import Model
from distill.methods.align.donor.own_tokens import translated_uses
from distill.models.fingerprint import model_fingerprint
from distill.models.locating import short_name
from distill.pipeline.job import Job
from distill.pipeline.rounding import Rounded, round_into
from distill.planner.own_text import to_choose_on
from distill.planner.quant_options import QuantOption, has_room, quant_options
from distill.util.files import atomic, remove, scratch_folder
from distill.util.machine import free_memory
from distill.util.progress import progress
from distill.util.timed_choices import remembered

_JUDGED = 1500, 8000  # The options are compared on between so many tokens of held-out text.
_ENOUGH_PROMPTS = 8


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
            if job.candidate.method.improves and has_room(job.candidate, free_memory()):
                start = options[0].body, options[0].head
                options.append(QuantOption(*start, own_vocabulary=bool(job.donor), start=True))
            found = _search(job, options, writer)
            found["machine"] = config.placement.machine()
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
        if option.start:
            return self._write_start(option, path)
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

    def _write_start(self, option: QuantOption, path: Path) -> None:
        """A GGUF keeps its types, unless the user chose one. A run stands for its own draft."""
        candidate, quant = self._job.candidate, self._job.config.quant
        source = candidate.source
        model = Path(run_draft(source.name)) if is_run(source.name) else source.path
        family = source.family if candidate.features else None
        keeps_tokens = option.own_vocabulary or (family and model.is_file())
        quant = quant or (None if model.is_file() else option.body)
        keys = None if keeps_tokens else self._keys
        convert(model, path, quant, family=family, match=keys, head=quant, advise=False)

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
        results = [
            audition.Result(
                GGUFFile(scratch / f"{number}.gguf"), own, cost, timings.speedup(cost, own)
            )
            for number, (own, cost) in enumerate(zip(agreements, timings.drafts, strict=True))
        ]
        tried = list(map(_trial, options, results))
        models = map(model_fingerprint, (folder / "student", job.target))
        question = ["packing", *models, placement.conditions(), job.cache_key]

        def keep_best(count: int, name: str) -> QuantTrial:
            keys = [option.key for option in options[:count]]
            best = remembered(question, keys, lambda: fastest(results[:count]))
            if name == DRAFT or options[best].own_vocabulary:
                with atomic(folder / name) as result:
                    (scratch / f"{best}.gguf").replace(result)
            return tried[best]

        best = keep_best(sum(not option.own_vocabulary for option in options), DRAFT)
        found = best.to_json() | {"tried": tried}
        if job.donor and (own := keep_best(len(options), FASTEST)).own_vocabulary:
            found["fastest"] = own
        elif job.donor:  # An earlier round may have left one.
            remove(folder / FASTEST)
        advance(1, f"{best.body}, head {best.head}")
    return found


def _judged_text(job: Job, target: Model) -> list[Sample]:
    """Held-out text has the training text's source, so it flatters training beside the start."""
    config = job.config
    judged = int(np.clip(config.seconds or (config.tokens or 0) / 50, *_JUDGED))
    prompts = to_choose_on(config, job.data)
    if not (prompts or (job.candidate.method.improves and not config.examples)):
        return first_tokens(job.cache().split()[1], judged)
    samples = audition.answers(target, config.placement.threads, config.thinking, prompts)
    if len(samples) < _ENOUGH_PROMPTS and config.examples:
        samples += first_tokens(job.cache().split()[1], _JUDGED[0] // 2)
    return samples


def _trial(option: QuantOption, result: audition.Result | None = None) -> QuantTrial:
    flags = ("own_vocabulary", "rounded", "start")
    fields: dict[str, Any] = {flag: True for flag in flags if getattr(option, flag)}
    fields |= {
        "body": option.body.name,
        "head": option.head.name,
        "head_tokens": option.head_tokens,
    }
    if result:
        fields |= {name: getattr(result, name) for name in ("cost", "agreement", "speedup")}
    if result and option.start:
        fields["body"] = fields["head"] = next(iter(tensor_types(result.file)))
    return QuantTrial.model_validate(fields)
