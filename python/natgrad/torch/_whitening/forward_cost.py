"""Counts the multiply-adds of the forward passes before the first step, for the FLOP budget."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from natgrad.torch._compat import get_active_ddp_module, unwrap_compiled
from natgrad.torch._distributed import ProcessGroup
from natgrad.torch._hooks import TransientHook

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class _CostHook(TransientHook):
    """A forward hook. One instance serves all layers of a model."""

    def __init__(self) -> None:
        self.cost = 0
        self.ddp_module: DistributedDataParallel | None = None

    def __call__(self, module: nn.Module, _: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor) and not output.is_nested and output.ndim > 0:
            channel_dim = -1 - len(module.kernel_size) if isinstance(module, _CONVOLUTIONS) else -1
            position_count = output.numel() // max(1, output.shape[channel_dim])
            self.cost += position_count * sum(weight.numel() for weight in _list_matrices(module))
        self.ddp_module = get_active_ddp_module() or self.ddp_module


def _list_matrices(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]


def _remove_hooks(handles: Sequence[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class ForwardCostCounter:
    """Its hooks stay until it is closed or deleted. A compiled model gets none, as they would recompile it."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._hook = unwrap_compiled(model), _CostHook()
        modules = list(model.modules())
        if any(
            unwrap_compiled(module) is not module or isinstance(module, torch.jit.ScriptModule) for module in modules
        ):
            modules = []
        layers = (module for module in modules if not isinstance(module, nn.Embedding | nn.EmbeddingBag))
        handles = [layer.register_forward_hook(self._hook) for layer in layers if _list_matrices(layer)]
        self.close = weakref.finalize(self, _remove_hooks, handles)

    def find_ddp_module(self) -> DistributedDataParallel | None:
        """The model may have been wrapped after this counter was created, in which case the hook has seen that."""
        return self._model if isinstance(self._model, DistributedDataParallel) else self._hook.ddp_module

    def compute_cost(self, group: Any, device: torch.device) -> float | None:
        """Returns the mean over the ranks of `group`, or None if it is unknown or might differ between processes."""
        if group is None and distributed.is_available() and distributed.is_initialized():
            return None
        return float(ProcessGroup(group).all_reduce_mean(torch.tensor(float(self._hook.cost), device=device))) or None
