"""Reads the teacher's text as a student needs it, for the stages that do."""

from dataclasses import dataclass
from functools import cache as once
from functools import partial
from pathlib import Path

import numpy as np

from distill.export.tokenizer import tokenizer_of
from distill.formats.cache import Cache, ReadStates
from distill.formats.run import RunState
from distill.formats.samples import USUAL_OPENING, Sample, Samples, opening_of, opens_with
from distill.generate.reading import Teacher
from distill.methods.align.donor.own_tokens import OwnTokens
from distill.pipeline.job import Job

_CHECKED = 32_000  # rows of the held-out text
_WHOLE_EVERY = 8
_KEPT = USUAL_OPENING // 4  # tokens at each end of a long opening


@dataclass(frozen=True)
class StudentText:
    samples: Samples
    held_out: Samples
    opening: np.ndarray  # The samples start with these tokens.
    audition: Samples


@dataclass(frozen=True)
class Text:
    """Any worker can open this. A student with `own_tokens` has another tokenizer."""

    cache: Cache
    teacher: Teacher
    own_tokens: tuple[Path, Path] | None = None
    audition: Cache | None = None  # It has answers to prompts of another source.

    def split(self) -> tuple[Samples, Samples]:
        """For a head they have states. The teacher is loaded only if some are not kept."""
        return self.cache.split(self._state_reader())

    def for_student(self, context: int, length: int | None = None) -> StudentText:
        """The samples to train on have at most `length` tokens, if that is given."""
        samples, held_out = self.cache.split(states := self._state_reader())
        audition = self.audition.samples(states) if self.audition else Samples.of(())
        plain = self.cache.split()[0]  # Reading these loads no teacher.
        opening = opening_of(plain)
        translate = OwnTokens(*map(tokenizer_of, self.own_tokens)) if self.own_tokens else None

        def read(sample: Sample, longest: int) -> Sample:
            return _within(translate(sample) if translate else sample, longest)

        def prepared(given: Samples) -> Samples:
            short, longest = with_short_openings(given, opening), length or context
            return short.mapped(partial(read, longest=longest), short.lengths.clip(max=longest))

        def checked(given: Samples) -> Samples:
            """Each is read once, at its first check. A resumed run need not wait for that."""
            if translate:
                given = given[np.array([read(own, context)["role"].any() for own in given], bool)]
            kept = once(lambda number: read(given[number], context))
            return Samples(kept, np.arange(len(given)), given.lengths.clip(max=context))

        return StudentText(
            prepared(samples),
            checked(held_out.spread(_CHECKED)),
            opening_of(prepared(plain)),
            checked(audition),
        )

    def _state_reader(self) -> ReadStates:
        reader = once(self.teacher.reader)
        return lambda sample: reader().states(sample)


def text_of(job: Job, state: RunState | None = None) -> Text:
    config = job.config
    layers = job.candidate.captured_layers
    teacher = Teacher(config.teacher.path, job.target, config.placement, layers)
    return Text(job.cache(), teacher, job.own_tokens(state) if state else None)


def with_short_openings(samples: Samples, opening: np.ndarray) -> Samples:
    """Cuts the middle out of a long system prompt in most samples, since it takes no loss."""
    if len(opening) <= USUAL_OPENING:
        return samples
    cut = slice(_KEPT, len(opening) - _KEPT)

    def shortened(sample: Sample) -> Sample:
        is_given = opens_with(sample, opening) and not sample["role"][: len(opening)].any()
        stays_whole = not sample["token"].sum() % _WHOLE_EVERY
        return np.delete(sample, cut) if is_given and not stays_whole else sample

    saved = (cut.stop - cut.start) * (_WHOLE_EVERY - 1) // _WHOLE_EVERY
    return samples.mapped(shortened, np.maximum(samples.lengths - saved, samples.lengths // 8))


def _within(sample: Sample, context: int) -> Sample:
    """A student's context may be shorter than the teacher's, and even than a prompt."""
    return sample[:context] if sample["role"][:context].any() else sample[-context:]
