"""The fourth stage quantises the student in several ways, and keeps the fastest as `draft.gguf`.

A donor is tried in its own tokens too, and is kept beside that file if it is faster still.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from distill.decode.cost import expected_speedup
from distill.eval import audition
from distill.export.convert import convert, tensor_types
from distill.export.tokenizer import tokenizer_of, vocabulary_keys
from distill.export.trimming import common_tokens, translated_uses
from distill.formats.cache import Sample, first_tokens, token_uses
from distill.formats.run import Exported, QuantTrial, RunState
from distill.formats.rundir import DRAFT, FASTEST, remove_checkpoint
from distill.llamacpp import Model
from distill.methods.drafting import drafter_for, load
from distill.models.locating import short_name
from distill.models.weights import Weights, model_fingerprint
from distill.pipeline.job import Job
from distill.pipeline.refills import remove_refills
from distill.planner.quant_options import QuantOption, donor_options, quant_options
from distill.util.files import atomic, remove, scratch_folder
from distill.util.machine import free_memory
from distill.util.progress import progress
from distill.util.timed_choices import remembered

_JUDGED = 1500, 8000  # The options are compared on between so many tokens of held-out text.
_WORTH_IT = 1.01  # A rougher option must gain this much, since timings are noisy.


def export(job: Job, state: RunState) -> Exported:
    config = job.config
    writer = _Writer(job, state)
    student = writer.student
    options = quant_options(student.family, student.shape, config.quant, free_memory())
    if config.loads_target:
        options += donor_options(job.donor, config.quant, free_memory()) if job.donor else []
        found = _search(job, options, writer)
    else:
        writer.write(options[0], config.folder / DRAFT)
        found = _trial(options[0]).to_json() | {"tried": []}
    remove_checkpoint(config.folder)
    remove_refills(config.folder)
    for number in range(len(state.rounds)):
        remove(config.folder / f"start-{number + 1}")
    return Exported(types=tensor_types(config.folder / DRAFT), **found)


class _Writer:
    def __init__(self, job: Job, state: RunState) -> None:
        assert state.stages.prune
        config = job.config
        self._job = job
        self._f16_layers = job.candidate.method.f16_layers(state.stages.prune)
        self._keys = vocabulary_keys(job.target if config.loads_target else job.tokenizer_source)
        self._name = f"Draft for {short_name(config.teacher.name)}"
        self.student = Weights(config.folder / "student", head=job.candidate.method.family)

    def write(self, option: QuantOption, path: Path) -> None:
        source = self._job.candidate.source.path
        own = option.own_vocabulary
        tokens = []
        if option.head_tokens:
            keys = vocabulary_keys(source) if own else self._keys
            tokens = common_tokens(keys, option.head_tokens, self._own_uses if own else self._uses)
        convert(
            source if own else self.student.path,
            path,
            option.body,
            family=self._job.candidate.method.family,
            match=None if own else self._keys,
            name=self._name,
            head=option.head,
            f16_layers=self._f16_layers,
            head_tokens=tokens,
        )

    @cached_property
    def _uses(self) -> np.ndarray:
        return token_uses(self._job.cache().split()[0], self.student.shape.vocab)

    @cached_property
    def _own_uses(self) -> np.ndarray:
        donor = tokenizer_of(self._job.candidate.source.path)
        return translated_uses(self._uses, self._job.tokenizer(), donor)


def _search(job: Job, options: list[QuantOption], writer: _Writer) -> dict[str, Any]:
    """Times and scores each option, and moves the best into the run's folder."""
    folder = job.config.folder
    placement = job.config.placement
    model = Model(job.target, gpu_layers=placement.gpu_layers)
    samples = _judged_text(job, model)
    target = audition.context_for(model, samples, placement.threads)
    with scratch_folder(folder) as scratch, progress("export") as advance:
        drafters = []
        for number, option in enumerate(options):
            advance(number / len(options) / 2, f"{option.body.name}, head {option.head.name}")
            writer.write(option, scratch / f"{number}.gguf")
            draft = load(scratch / f"{number}.gguf", placement.draft_gpu_layers)
            drafters.append(drafter_for(target, draft, target.size, placement.threads, scratch))
        advance(0.5, "measuring each")
        agreements, timings = audition.score(target, drafters, samples)
        del drafters, draft
        tried: list[QuantTrial] = []
        scores = []
        for option, cost, agreement in zip(options, timings.drafts, agreements, strict=True):
            speedup = expected_speedup(timings.verify, cost, agreement)
            scores.append(speedup if tried else speedup * _WORTH_IT)
            tried.append(_trial(option, cost=cost, agreement=agreement, speedup=speedup))
        models = map(model_fingerprint, (folder / "student", job.target))
        question = ["packing", *models, placement.key]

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
    """The teacher's own prompts would favour the student that was trained on them over a donor."""
    config = job.config
    if job.donor and not len(job.data.training):
        return audition.answers(target, config.placement.threads, config.thinking)
    judged = int(np.clip(config.seconds or (config.tokens or 0) / 50, *_JUDGED))
    return first_tokens(job.cache().split()[1], judged)


def _trial(option: QuantOption, **figures: Any) -> QuantTrial:
    own: dict[str, Any] = {"own_vocabulary": True} if option.own_vocabulary else {}
    fields = {"body": option.body.name, "head": option.head.name, "head_tokens": option.head_tokens}
    return QuantTrial.model_validate(fields | own | figures)
