"""Counts what speculation did."""

from collections import Counter
from dataclasses import dataclass, field

from distill.decode.tree import Node


@dataclass
class Speculation:
    """Holds decoding's counts. Reading the prompt gives the first token, and is not a step."""

    reused_tokens: int = 0  # of the prompt, which the target still held
    prompt_tokens: int = 0  # the rest
    prompt_seconds: float = 0.0
    tokens: int = 0  # after the first
    seconds: float = 0.0  # after the first, without the time that the caller kept each token
    steps: int = 0  # passes of the target
    drafted: int = 0
    accepted: int = 0
    model_steps: int = 0  # steps in which a draft model ran
    prediction_drafted: int = 0  # of those, from the client's prediction
    prediction_accepted: int = 0
    drafted_at: Counter[int] = field(default_factory=Counter, repr=False)  # steps, by depth
    accepted_at: Counter[int] = field(default_factory=Counter, repr=False)

    @property
    def acceptance(self) -> float:
        """Gives accepted over drafted, as llama-server counts it."""
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps if self.steps else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    def timings(self) -> dict[str, float]:
        """Gives one answer's counts under llama-server's names."""
        return {
            "cache_n": self.reused_tokens,
            "prompt_n": self.prompt_tokens,
            "prompt_ms": 1000 * self.prompt_seconds,
            "predicted_n": self.tokens + 1,
            "predicted_ms": 1000 * self.seconds,
            "predicted_per_second": self.tokens_per_second,
            "draft_n": self.drafted,
            "draft_n_accepted": self.accepted,
        }

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(**{name: n + getattr(other, name) for name, n in vars(self).items()})


def count_step(counts: Speculation, nodes: list[Node]) -> None:
    counts.steps += 1
    counts.drafted += len(nodes) - 1
    counts.prediction_drafted += sum(node.is_predicted for node in nodes)
    counts.model_steps += any(node.asked for node in nodes)
    for depth in range(max(node.depth for node in nodes)):
        counts.drafted_at[depth + 1] += 1


def count_token(counts: Speculation, node: Node, seconds: float) -> None:
    counts.tokens += 1
    counts.seconds += seconds
    if node.row is not None:
        counts.accepted += 1
        counts.prediction_accepted += node.is_predicted
        counts.accepted_at[node.depth] += 1
