"""Decides what each recording gives a run: the teacher's own answers, or only prompts."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain

from distill.data.prompts import Prompt
from distill.data.split import Data, DiskPrompts
from distill.formats.recording import Recording
from distill.generate.recorded import divergence, key_of
from distill.models.fingerprint import model_fingerprint
from distill.pipeline.job import Job
from distill.util.progress import note

# This is in nats of KL. SmolLM2-135M's Q4_0 is 0.26 from its Q8_0, and the 360M is 0.43 from it.
_NEAR = 0.3


def with_recordings_checked(job: Job) -> Job:
    """Keeps the recordings that the teacher might have written. Any other gives only prompts."""
    file = job.target if job.target.exists() else job.config.runnable
    recordings = job.data.recordings
    teachers = file and recordings and model_fingerprint(file)
    foreign = [recording for recording in recordings if recording.index.fingerprint != teachers]
    if not foreign:
        return job
    far = [recording for recording in foreign if not _is_near(job, recording)]
    data = _with_only(job.data, [recording for recording in recordings if recording not in far])
    if far:
        data.training = DiskPrompts(chain(data.training, _prompts(_with_only(job.data, far))))
    return replace(job, data=data, rescores_recordings=far != foreign)


def _is_near(job: Job, recording: Recording) -> bool:
    """Says whether its model predicts as much like the teacher as a quantisation would."""
    holds = f"{recording.folder} holds the answers of {recording.index.target}"
    if recording.index.vocabulary != job.vocabulary:
        cause = "which has another vocabulary than the teacher"
    elif not job.config.loads_target:
        cause = "which can't be compared with a teacher that is not loaded"
    else:
        placement = job.config.placement
        kl = divergence(recording.newest_first(), placement.load(job.target), placement.threads)
        if kl <= _NEAR:
            note(
                f"{holds}, which predicts much as the teacher does (KL {kl:.2f}). The teacher "
                "reads them again, and its own predictions are trained on."
            )
            return True
        cause = f"which does not predict as the teacher does (KL {kl:.2f})"
    note(f"{holds}, {cause}. The teacher answers its prompts afresh.")
    return False


def _with_only(data: Data, recordings: list[Recording]) -> Data:
    data = copy(data)
    data.recordings = recordings
    return data


def _prompts(data: Data) -> Iterator[Prompt]:
    """Gives those that may be trained on. A plain completion's record has no messages."""
    left = set(map(key_of, data.recorded()))
    for exchange in chain.from_iterable(own.newest_first() for own in data.recordings):
        prompt = Prompt(exchange.messages, tools=exchange.tools)
        if (key := key_of(exchange.sample())) in left and not prompt.is_blank:
            left.remove(key)
            yield prompt
