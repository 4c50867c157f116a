"""How a context's threads share one operation.

Each thread starts on its own run of the items, so that it reads memory in order. Once that is done
it takes items from the others, so that no core waits for a slower one.

The team's counters are all zero between operations. One counts the threads that have left, one for
each phase its finished items, and one for each thread and phase the items taken from that thread.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import int32, int64, types

from distill.kernel.instructions import relax
from distill.kernel.language import inline
from distill.kernel.layout import COUNTER, PHASES, WORKSPACE
from distill.kernel.memory import atomic_add, atomic_load, call, divide_up, least, store
from distill.kernel.records import Record, RecordOf, record

OPERATION = types.void(int64, int32, int32, int64)  # a node, a thread, their number, and our data
Workspace = RecordOf(WORKSPACE)
# A claim takes one in so many of the items that are left. Each waits for all earlier writes.
_CLAIMS = 3
_SPINS_PER_YIELD = 1 << 10

Work = Callable[[Any, int], None]  # a job, and the number of an item


class Member(NamedTuple):
    workspace: Record
    thread: int
    threads: int


@inline
def join(address: int, thread: int, threads: int) -> Member:
    """A thread beyond the member's `threads` must leave at once."""
    workspace = record(Workspace, address)
    if thread == 0 and workspace.read_tokens:  # The next graph starts afresh.
        workspace.read_tokens = 0
    return Member(workspace, thread, least(threads, workspace.threads))


@inline
def _take_items(me: Member, phase: int, count: int, work: Work, job: Any) -> int:
    """Gives how many of the items this thread did."""
    done = 0
    for turn in range(me.threads):
        owner = (me.thread + turn) % me.threads
        taken = me.workspace.team + (1 + PHASES + owner * PHASES + phase) * COUNTER
        start, end = count * owner // me.threads, count * (owner + 1) // me.threads
        left = end - start - atomic_load(taken)
        while left > 0:
            some = divide_up(left, _CLAIMS)
            first = start + atomic_add(taken, some)
            for item in range(first, least(first + some, end)):
                work(job, item)
                done += 1
            left = end - first - some
    return done


@inline
def share(me: Member, phase: int, count: int, work: Work, job: Any) -> None:
    """Runs a phase whose results the next one reads. It ends when the work is done, by anyone."""
    finished = me.workspace.team + (1 + phase) * COUNTER
    done = _take_items(me, phase, count, work, job)
    if done:
        atomic_add(finished, done)
    spins = 0
    while atomic_load(finished) < count:
        relax()
        spins += 1
        if spins % _SPINS_PER_YIELD == 0:  # There may be more threads than cores.
            call(me.workspace.give_way)


@inline
def share_last(me: Member, count: int, work: Work, job: Any) -> None:
    """Runs the last phase. ggml waits for all threads after it."""
    _take_items(me, PHASES - 1, count, work, job)
    team = me.workspace.team
    if atomic_add(team, 1) + 1 == me.threads:
        for counter in range(1 + PHASES + me.threads * PHASES):
            if atomic_load(team + counter * COUNTER):
                store(team + counter * COUNTER, int64(0))
