"""A proposer decides which tokens to verify in each step."""

from distill.decode.sampling import Sampler
from distill.decode.tree import Node
from distill.util.errors import BadValue

LONGEST_DRAFT = 64


def require_length(draft_max: int | None) -> None:
    if draft_max is not None and draft_max not in range(LONGEST_DRAFT + 1):
        raise BadValue(f"draft_max is {draft_max!r}. Give a number from 0 to {LONGEST_DRAFT}.")


class Proposer:
    """This one proposes nothing, which is plain decoding."""

    width = 0  # Each batch is padded to so many rows.

    def begin(self, prompt: list[int], left: int, sampler: Sampler) -> None:
        """An answer of up to `left` tokens starts. From here on, each context extends the last."""

    def propose(self, context: list[int], left: int, room: int, sampler: Sampler) -> list[Node]:
        """Gives the root, then up to `room` tokens at depths under `left`, parents first.

        A node that has a draw must be among them: leaving it out after seeing the draw would bias
        the sampling.
        """
        return [Node(context[-1])]

    def verified(self, nodes: list[Node], seconds: float) -> None:
        """Learns how long the target took to verify these nodes."""

    def stepped(self, tokens: int, seconds: float) -> None:
        """Learns what the whole step gave and took, with its drafting and sampling."""
