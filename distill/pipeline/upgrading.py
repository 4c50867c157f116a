"""Finishes the migration of an older run, where that takes its inputs as well as its records."""

from distill.formats.run import RunState
from distill.models.fingerprint import sampled_fingerprint
from distill.pipeline.job import Job

_WHOLE_HASHES = 3  # the first format that has them


def upgrade(job: Job, stored: RunState) -> None:
    """Gives `stored` the job's fingerprint of each input that it recognises."""
    if stored.format >= _WHOLE_HASHES:
        return
    for name, path in job.models.items():
        if path and getattr(stored.fingerprints, name) == sampled_fingerprint(path):
            setattr(stored.fingerprints, name, getattr(job.fingerprints, name))
