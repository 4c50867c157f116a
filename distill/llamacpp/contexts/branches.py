"""Each branch of a tree is a sequence, which shares its slot's cells up to the root."""

from collections.abc import Iterable

import llama_cpp


class Branches:
    """One slot at a time has them. They keep its prefix, so a step shares only the new cells."""

    def __init__(self, handle: llama_cpp.llama_context_p, slots: int) -> None:
        self.ids = range(slots, llama_cpp.llama_n_seq_max(handle))
        self._memory = llama_cpp.llama_get_memory(handle)
        self._owner = 0
        self._shared: dict[int, int] = {}  # tokens, by branch
        # Cells that slide out of a window are reused, and the sequences would then differ.
        self._keeps = not llama_cpp.llama_model_n_swa(llama_cpp.llama_get_model(handle))

    def lend(self, slot: int, leaves: int, length: int) -> list[int]:
        """Gives a sequence for each leaf, the slot's own first. Each has its `length` tokens."""
        if leaves > len(self.ids) + 1:
            raise ValueError("this context can't hold the tree")
        if (branches := self.ids[: leaves - 1]) and slot != self._owner:
            self.cut(self._owner, 0)
            self._owner = slot
        for branch in branches:
            start = self._shared.get(branch, 0)
            llama_cpp.llama_memory_seq_cp(self._memory, slot, branch, start, -1)
            self._shared[branch] = length
        return [slot, *branches]

    def trim(self, branches: Iterable[int]) -> None:
        """Takes the last tree out of them."""
        for branch in branches:
            self._keep(branch, self._shared[branch] if self._keeps else 0)

    def cut(self, slot: int, length: int) -> None:
        """Call when a slot goes back to `length` tokens."""
        for branch, shared in self._shared.items() if slot == self._owner else ():
            if shared >= length:
                self._keep(branch, length)

    def _keep(self, branch: int, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, branch, length, -1)
        self._shared[branch] = length


def lay_out(parents: list[int], start: int) -> tuple[list[list[int]], list[int]]:
    """Gives the leaves under each row, by number, and its position."""
    if not all(0 <= parent < row for row, parent in enumerate(parents[1:], 1)):
        raise ValueError("a parent must come before its children")
    positions = [start]
    inner = set(parents)
    for parent in parents[1:]:
        positions.append(positions[parent] + 1)
    branches: list[list[int]] = [[] for _ in parents]
    leaves = [row for row in range(len(parents)) if row not in inner]
    for branch, row in enumerate(sorted(leaves, key=lambda leaf: -positions[leaf])):
        while row >= 0:
            branches[row].append(branch)
            row = parents[row] if row else -1
    return branches, positions
