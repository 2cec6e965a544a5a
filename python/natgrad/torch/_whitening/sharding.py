"""Parameters that FSDP2 has sharded. Each has one owner, the rank that holds its state and computes its update."""

import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from natgrad.torch._whitening.update import StepInputs, subtract_updates


def is_sharded(tensor: Tensor) -> bool:
    """No tensor is a DTensor unless that module was imported, and importing it is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gather_full_tensor(tensor: Any) -> Tensor:
    """A collective operation, if `tensor` is sharded."""
    full_tensor: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full_tensor


class Sharding:
    """The methods that take tensors are collective operations.

    Attributes:
        group: The process group of the ranks that share the work.
        parameter_indices: The index among the optimizer's parameters, for each block index.
    """

    def __init__(self, parameters: Sequence[Tensor], mesh: Any) -> None:
        self.group = mesh.get_group(mesh.ndim - 1)
        self._rank: int = self.group.rank()
        # The ranks take turns at the parameters of each shape. That depends on nothing that a checkpoint could change.
        self._owners, counts, offsets = list[int](), Counter[torch.Size](), dict[torch.Size, int]()
        for parameter in parameters:
            offset = offsets.setdefault(parameter.shape, len(offsets))
            self._owners.append((offset + counts[parameter.shape]) % self.group.size())
            counts[parameter.shape] += 1
        self.parameter_indices: list[int] = []

    @classmethod
    def detect(cls, parameters: Sequence[Any]) -> "Sharding | None":
        return next((cls(parameters, tensor.device_mesh) for tensor in parameters if is_sharded(tensor)), None)

    def is_owner(self, parameter_index: int) -> bool:
        return self._owners[parameter_index] == self._rank

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor, group=self.group)
        return tensor

    def gather_gradients(self, gradients: Mapping[int, Tensor], owned_indices: Collection[int]) -> dict[int, Tensor]:
        """Returns the whole gradients of this rank's blocks."""
        owned = set(owned_indices)
        gathered = ((index, gather_full_tensor(gradient)) for index, gradient in gradients.items())
        return {index: gradient for index, gradient in gathered if index in owned}

    def scatter_updates(
        self, inputs: StepInputs, updates: dict[int, Tensor], dtype: torch.dtype, is_finite: Tensor
    ) -> None:
        """Sends each block's update from its owner to all ranks, which subtract their shards of it."""
        from torch.distributed.tensor import distribute_tensor

        parameter: Any
        for index, parameter in inputs.parameters.items():
            if index in updates:
                update = updates.pop(index).reshape(parameter.shape).contiguous()
            else:
                update = torch.empty(parameter.shape, dtype=dtype, device=parameter.device)
            distributed.broadcast(update, group=self.group, group_src=self._owners[self.parameter_indices[index]])
            if is_sharded(parameter):
                shards = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
                parameter, update = parameter.to_local(), shards.to_local()
            subtract_updates([parameter], update, [inputs.decays[index]], is_finite, inputs.seed + index)

    def merge_rows(self, rows: Tensor, owned_indices: Sequence[int], indices: Sequence[int]) -> Tensor:
        """Returns a row for each of `indices`, given those of this rank's blocks."""
        rows_by_index, zeros = dict(zip(owned_indices, rows.unbind(), strict=True)), rows.new_zeros(rows.shape[1])
        return self.sum_over_ranks(torch.stack([rows_by_index.get(index, zeros) for index in indices]))
