"""Says how far a ridge regression is shrunk, for numpy's arrays and torch's tensors alike."""

from typing import Any


def penalties(energies: Any, rows: int, shrinkage: float, per_input: float = 0.5) -> Any:
    """Gives what is added to each input's energy. It grows where the rows are few.

    `per_input` is the share that follows an input's own energy, and the rest follows the mean.
    """
    own = per_input * energies + (1 - per_input) * energies.mean()
    return shrinkage * max(1, 8 * len(energies) / max(rows, 1)) * own + 1e-20
