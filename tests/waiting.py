"""On torch's meta device, a tensor has no values that the host could wait for."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")


class NoWaiting(TorchDispatchMode):
    """The meta device refuses to give values. This refuses what would wait on a GPU besides."""

    def __init__(self):
        super().__init__()
        self.calls = self.products = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.__name__.partition(".")[0], kwargs or {}
        tensors = [x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x)]
        if any(x.is_meta for x in tensors):
            assert name not in ("nonzero", "masked_select", "_unique2", "_local_scalar_dense"), op
            assert all(x.is_meta or not x.dim() for x in tensors), f"{op} mixes devices"
            assert "index" not in name or torch.bool not in [x.dtype for x in tensors[1:]], op
        elif name == "_to_copy" and kwargs.get("device") == META:
            assert kwargs.get("non_blocking"), "a blocking copy waits for all that is queued"
        self.calls += 1
        self.products += name == "mm"
        return op(*args, **kwargs)
