from hypothesis import given
from hypothesis import strategies as st

from distill.util.crowding import Clocks, Crowding


class Machine:
    """Shares its CPUs evenly among all threads, unless ours outrank the others."""

    def __init__(self, cpus, outranks=False):
        self.cpus, self.outranks = cpus, outranks
        self.wall = self.ours = self.busy = 0.0
        self.crowding = Crowding(lambda: Clocks(self.wall, self.ours), lambda: (cpus, self.busy))

    def settled(self, wanted, others):
        for _ in range(100):
            with self.crowding.threads(wanted) as count:
                share = 1 if self.outranks else min(self.cpus / (count + others), 1)
                self.wall += 0.03
                self.ours += 0.03 * count * share
                self.busy += 0.03 * min(count + others, self.cpus)
        return count


@given(st.integers(2, 64), st.data())
def test_threads_leave_the_cores_that_others_use_and_come_back(cpus, data):
    machine, others = Machine(cpus), data.draw(st.integers(1, cpus // 2))
    assert machine.settled(cpus, 0) == cpus
    assert cpus - others <= machine.settled(cpus, others) <= cpus - others + 1
    assert machine.settled(cpus, 0) == cpus


def test_two_on_two_cores_get_one_each():
    machine = Machine(2)
    assert [machine.settled(2, others) for others in (2, 1, 9, 0)] == [1, 1, 1, 2]


def test_others_that_take_no_core_of_ours_change_nothing():
    assert Machine(16).settled(8, 8) == 8
    assert Machine(8, outranks=True).settled(8, 20) == 8
    assert Machine(2).settled(5, 0) == 5  # The user asked for more threads than cores.
