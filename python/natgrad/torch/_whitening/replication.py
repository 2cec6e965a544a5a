"""Shares out the basis updates among the ranks of DistributedDataParallel.

Every rank keeps the whole state, so that the `state_dict` of any one rank is complete.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from natgrad.torch._compat import is_join_enabled
from natgrad.torch._whitening.stack import StackSlice


def get_process_group(wrapper: DistributedDataParallel | None) -> Any:
    """Returns None unless all ranks of a wrapper take every step."""
    return None if wrapper is None or is_join_enabled(wrapper) else wrapper.process_group


def find_local_indices(wrapper: DistributedDataParallel | None, parameters: Sequence[Tensor]) -> set[int]:
    """Returns the indices of the parameters whose gradients the wrapper does not average."""
    if wrapper is None:
        return set()
    named = wrapper.module.named_parameters()
    replicated_ids = {id(parameter) for name, parameter in named if name not in wrapper.parameters_to_ignore}
    return {index for index, parameter in enumerate(parameters) if id(parameter) not in replicated_ids}


def share_basis_updates(
    batches: Sequence[StackSlice], update_bases: Callable[[Sequence[StackSlice]], None], group: Any
) -> None:
    """Calls `update_bases` on this rank's part of each batch, and receives the other parts."""
    rank, size, parts = group.rank(), group.size(), []
    for offset, batch in enumerate(batches):
        # The rotation spreads the batches that have fewer blocks than there are ranks.
        position, count = (rank + offset) % size, batch.stop - batch.start
        start, stop = (batch.start + count * boundary // size for boundary in (position, position + 1))
        parts.append(StackSlice(batch.stack, start, stop))
    update_bases([part for part in parts if part.blocks])
    for batch, part in zip(batches, parts, strict=True):
        for tensor in filter(lambda tensor: tensor.numel(), batch.list_tensors()):
            tensor[: part.start - batch.start] = 0
            tensor[part.stop - batch.start :] = 0
            distributed.all_reduce(tensor, group=group)
