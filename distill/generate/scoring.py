"""Chooses who scores text that the teacher did not write: a server, all workers, or this one."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice

from distill.compute import distributed
from distill.compute.device import open_device, own_memory
from distill.formats.samples import Sample
from distill.generate import capacity
from distill.generate.endpoint import Endpoint
from distill.generate.pipelined import Pipeline
from distill.generate.reading import Teacher
from distill.models.weights import open_teacher


@dataclass(frozen=True)
class Scorer:
    name: str
    score: Callable[[list[Sample]], Iterable[Sample]]
    at_once: int = 1  # It should be given so many samples together.

    def groups(self, groups: Iterable[list[Sample]]) -> Iterator[list[Sample]]:
        rest = iter(groups)
        while some := list(islice(rest, self.at_once)):
            scored = iter(self.score([sample for group in some for sample in group]))
            yield from (list(islice(scored, len(group))) for group in some)


@contextmanager
def on_server(endpoint: Endpoint) -> Iterator[Scorer]:
    with ThreadPoolExecutor(at_once := endpoint.requests_at_once) as pool:
        yield Scorer("a server", partial(pool.map, endpoint.scored), at_once)


@contextmanager
def on_this_machine(teacher: Teacher) -> Iterator[Scorer]:
    if _suits_pipeline(teacher):
        pipeline = Pipeline(teacher.weights, teacher.placement)
        yield Scorer(pipeline.name, pipeline.score, pipeline.at_once)
        pipeline.close()  # After a fault, the others may not be listening.
    else:
        reader = teacher.reader()
        yield Scorer(reader.name, partial(map, reader.scored))


def _suits_pipeline(teacher: Teacher) -> bool:
    """It gives no states, so a head's teacher reads alone."""
    gpu = own_memory(open_device(teacher.placement))
    if teacher.layers or not gpu:
        return False
    weights = open_teacher(teacher.weights)
    fits = capacity.suits_pipeline(weights.shape, distributed.world_size(), gpu[0])
    return fits and not weights.opaque
