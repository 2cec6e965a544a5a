"""Bypasses activation checkpoints in this thread. They would hide layers from the graph of a replay, and would
recompute them after the module's own parameters are back in place."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from natgrad.torch._compat import get_sequence_number, replace_checkpoint_hooks
from natgrad.torch._tracing.graph import Node, get_operation, walk_graph
from natgrad.torch._tracing.pytree import map_tensors
from natgrad.torch._tracing.randomness import PrivateGeneratorMode

_REENTRANT_OPERATION = "CheckpointFunction"


def has_reentrant_checkpoint(tensor: Tensor) -> bool:
    return _REENTRANT_OPERATION in map(get_operation, walk_graph(tensor.grad_fn))


class CheckpointBypassMode(TorchFunctionMode):
    """Makes non-reentrant checkpoints save their activations, and recomputes reentrant ones with a graph."""

    def __init__(self, generator_mode: PrivateGeneratorMode | None) -> None:
        super().__init__()
        self._generator_mode = generator_mode
        self._recomputed: dict[Node, tuple[Any, ...]] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        replace_checkpoint_hooks()
        args, kwargs = map_tensors(self.resolve_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def resolve_tensor(self, tensor: Tensor) -> Tensor:
        """Replaces an output of a reentrant checkpoint by its recomputed value. The mode must not be active."""
        if get_operation(node := tensor.grad_fn) != _REENTRANT_OPERATION:
            return tensor
        if node not in self._recomputed:
            self._recomputed[node] = self._recompute_outputs(node)
        recomputed: Tensor = self._recomputed[node][tensor.output_nr]
        return recomputed

    def _recompute_outputs(self, node: Node) -> tuple[Any, ...]:
        inputs = list(node.inputs)
        for index, tensor in zip(node.tensor_indices, node.saved_tensors, strict=True):
            inputs[index] = self.resolve_tensor(tensor)
        with contextlib.ExitStack() as stack, torch.enable_grad():
            if self._generator_mode is not None:
                stack.enter_context(self._generator_mode.rewind_to_node(get_sequence_number(node)))
            with self:
                outputs = node.run_function(*inputs)
            return tuple(map_tensors(self.resolve_tensor, outputs if isinstance(outputs, tuple) else (outputs,)))
