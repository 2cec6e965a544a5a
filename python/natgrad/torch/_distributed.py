"""Collective operations among the ranks of DistributedDataParallel."""

from typing import Any

import torch
from torch import Tensor, distributed


class ProcessGroup:
    """Wraps a `torch.distributed` process group. Without one, this process is the only rank."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.size: int = 1 if group is None else group.size()
        self.rank: int = 0 if group is None else group.rank()

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        """Returns the mean over the ranks, which is bit-identical on all of them. It may overwrite `tensor`."""
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        distributed.all_reduce(tensor, group=self.group)
        return tensor.div_(self.size)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenates the tensors of all ranks along the first dimension."""
        if self.size == 1:
            return tensor
        parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(self.size)]
        distributed.all_gather(parts, tensor.contiguous(), self.group)
        return torch.cat(parts)

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values
