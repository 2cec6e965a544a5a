"""The state of equally shaped parameters, as tensors whose first dimension runs over those parameters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from natgrad import _native
from natgrad.torch._whitening.kernels import StackKernels, Tilings


@dataclass(frozen=True)
class Block:
    """A parameter that has been given tiles."""

    index: int
    """Its index in the Rust controller."""
    parameter_index: int
    """Its index among the optimizer's parameters."""
    tilings: Tilings
    is_local: bool
    """Whether DistributedDataParallel leaves it out, so that it may differ between the ranks."""

    @property
    def has_dense_factor(self) -> bool:
        return any(tile_dim > 1 for _, tile_dim in self.tilings)


class Stack:
    def __init__(self, blocks: Sequence[Block], dtype: torch.dtype, device: torch.device) -> None:
        self.blocks, self.tilings, self.device = blocks, blocks[0].tilings, device
        self.kernels = StackKernels(self.tilings, dtype, device)
        self.tensors: dict[str, Tensor] = {}
        for name, shape, initial_value in _native.WhiteningPlanner.describe_state(self.tilings):
            tensor = torch.full((len(blocks), *shape), float(initial_value == "ones"), dtype=dtype, device=device)
            if initial_value == "identity":
                tensor.diagonal(dim1=-2, dim2=-1).fill_(1)
            self.tensors[name] = tensor

    def get_block_state(self, offset: int) -> dict[str, Tensor]:
        """Returns views of one block's tensors, without the empty ones of a diagonal factor."""
        return {name: tensor[offset] for name, tensor in self.tensors.items() if tensor.numel()}

    @cached_property
    def host_states(self) -> list[tuple[Tilings, list[NDArray[Any]]]]:
        """Each block's state as NumPy views, which Rust updates in place."""
        offsets = range(len(self.blocks))
        return [(self.tilings, [tensor[offset].numpy() for tensor in self.tensors.values()]) for offset in offsets]

    def split_into_batches(self, keys: Mapping[int, object]) -> Iterator["StackSlice"]:
        """Yields the consecutive blocks whose indices have equal `keys`. It omits those without a key."""
        start = 0
        for key, group in groupby(keys.get(block.index) for block in self.blocks):
            stop = start + len(list(group))
            if key is not None:
                yield StackSlice(self, start, stop)
            start = stop


@dataclass(frozen=True)
class StackSlice:
    """Consecutive blocks of a stack."""

    stack: Stack
    start: int
    stop: int

    @property
    def blocks(self) -> Sequence[Block]:
        return self.stack.blocks[self.start : self.stop]

    def list_tensors(self) -> list[Tensor]:
        is_whole = self.stop - self.start == len(self.stack.blocks)
        return [tensor if is_whole else tensor[self.start : self.stop] for tensor in self.stack.tensors.values()]


def create_stacks(blocks: Iterable[Block], parameters: Sequence[Tensor], dtype: torch.dtype) -> list[Stack]:
    groups = defaultdict(list)
    for block in blocks:
        parameter = parameters[block.parameter_index]
        groups[parameter.shape, parameter.dtype, parameter.device, block.tilings, block.is_local].append(block)
    return [Stack(group, dtype, device) for (_, _, device, *_), group in groups.items()]
