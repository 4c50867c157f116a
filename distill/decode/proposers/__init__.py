"""A proposer offers one sequence's guesses, and the controller shares out a step's rows."""

from dataclasses import dataclass

from distill.decode.sampling import Sampler
from distill.decode.tree import Node
from distill.llamacpp.contexts.passes import Passes, ready
from distill.util.errors import BadValue

LONGEST_DRAFT = 64


def require_length(draft_max: int | None) -> None:
    if draft_max is not None and draft_max not in range(LONGEST_DRAFT + 1):
        raise BadValue(f"draft_max is {draft_max!r}. Give a number from 0 to {LONGEST_DRAFT}.")


@dataclass(slots=True)
class Effort:
    """Says what the draft model did for one sequence in one step."""

    passes: int = 0
    tokens: int = 0
    seconds: float = 0.0  # Other sequences shared them.


@dataclass(slots=True)
class Proposal:
    """Offers the root, and then tokens to verify, parents first.

    The `required` nodes come first, and the rest by their chance. A node that has a draw must be
    required: leaving it out after seeing the draw would bias the sampling.
    """

    nodes: list[Node]
    required: int
    width: int = 0  # Where every step is padded, it asks for so many rows.
    effort: Effort | None = None  # It has none unless it goes by the controller's prices.
    is_copying: bool = False  # Its text has long been repeating its context.

    @classmethod
    def of_all(cls, nodes: list[Node], width: int = 0) -> "Proposal":
        return cls(nodes, len(nodes), width)


class Proposer:
    """Serves one sequence. This one proposes nothing, which is plain decoding."""

    def begin(self, prompt: list[int], left: int) -> None:
        """An answer of up to `left` tokens starts. From here on, each context extends the last."""

    def read(self, context: list[int]) -> Passes[None]:
        """The target has read so much of the prompt."""
        return ready(None)

    def propose(
        self, context: list[int], left: int, room: int, sampler: Sampler
    ) -> Passes[Proposal]:
        """Offers up to `room` tokens, at depths under `left`."""
        return ready(Proposal.of_all([Node(context[-1])]))
