from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from distill.engine.scheduler import Scheduler

CELLS = 400


@dataclass(eq=False)
class Job:
    length: int
    end: int


@given(st.lists(st.tuples(st.integers(1, CELLS), st.integers(1, CELLS)), max_size=12), st.data())
def test_every_job_ends_and_the_running_ones_always_fit(sizes, data):
    slots = data.draw(st.integers(1, 5))
    scheduler, started = Scheduler(slots, CELLS), []
    scheduler.waiting += (jobs := [Job(*sorted(size)) for size in sizes])
    while scheduler.running or scheduler.waiting:
        oldest = scheduler.running[:1]
        assert not {*oldest} & {*scheduler.give_way()}
        while job := scheduler.admit(lambda job: False):
            started += [job] * (job not in started)
        assert 0 < len(scheduler.running) <= slots and scheduler.spare >= 0
        for job in list(scheduler.running):
            job.length += 3
            if job.length > job.end:
                scheduler.remove(job)
    assert started == jobs


def test_a_job_that_defers_lets_the_next_go_first():
    scheduler = Scheduler(2, CELLS)
    scheduler.waiting += (jobs := [Job(5, 9), Job(5, 9)])
    assert scheduler.admit(lambda job: job is jobs[0]) is jobs[1]
    assert list(scheduler.waiting) == jobs[:1]
