"""Drafted tokens form a tree, whose root is the last token of the context."""

from collections.abc import Callable
from dataclasses import dataclass, field

from distill.decode.sampling import Draw


@dataclass(slots=True, eq=False)
class Node:
    token: int
    depth: int = 0
    chance: float = 1.0  # that the target gets this far
    row: int | None = None  # in the batch, if it was sent to be verified
    children: dict[int, "Node"] = field(default_factory=dict)
    draw: Draw | None = None  # of the next token
    asked: bool = False  # whether a draft model guessed the next token
    is_predicted: bool = False  # The client's prediction has this token here.
    observers: list[Callable[[int], None]] = field(default_factory=list)  # told the next token

    def grow(self, token: int, chance: float = 1.0) -> "Node":
        child = self.children[token] = Node(token, self.depth + 1, self.chance * chance)
        return child

    def reveal(self, token: int) -> "Node":
        """The target chose this token next. Its node has a row if it was verified too."""
        for learn in self.observers:
            learn(token)
        return self.children.get(token) or Node(token)


def chain(root: int, tokens: list[int]) -> list[Node]:
    nodes = [Node(root)]
    for token in tokens:
        nodes.append(nodes[-1].grow(token))
    return nodes


def as_batch(nodes: list[Node], width: int = 0) -> tuple[list[int], list[int]]:
    """Numbers the rows; gives each row's token and parent row. Parents must come first.

    The last token is repeated up to `width` rows. No node leads to those, so none is accepted.
    """
    parents = [-1] * len(nodes)
    for row, node in enumerate(nodes):
        node.row = row
    for row, node in enumerate(nodes):
        for child in node.children.values():
            if child.row is not None:
                parents[child.row] = row
    padding = range(len(nodes) - 1, width - 1)
    return [node.token for node in nodes] + [nodes[-1].token] * len(padding), [*parents, *padding]
