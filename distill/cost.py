"""What a draft is worth: measured costs, and the speed-up that they predict."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """In plain target steps."""

    verify: list[float]  # verify[k]: a batch of k drafted tokens and the target's own
    draft: float  # one drafted token

    def speedup(self, chance: float, length: int) -> float:
        """For tokens that are each accepted with this chance."""
        tokens_per_step = sum(chance**accepted for accepted in range(length + 1))
        return tokens_per_step / (self.verify[length] + length * self.draft)

    def best_length(self, chance: float) -> int:
        return max(range(1, len(self.verify)), key=lambda length: self.speedup(chance, length))
