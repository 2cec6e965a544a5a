"""Gives tiles and a weight scale to the parameters that have none yet."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from natgrad import _native
from natgrad.torch._settings import Settings
from natgrad.torch._whitening.sharding import gather_full_tensor, is_sharded
from natgrad.torch._whitening.stack import Block


def plan_blocks(
    controller: _native.WhiteningController,
    model: nn.Module,
    parameters: Sequence[Tensor],
    settings: Settings,
    dtype: torch.dtype,
    forward_cost: float | None,
    parameter_indices: Sequence[int],
    is_local: bool,
) -> list[Block]:
    """Adds a block to `controller` for each of `parameter_indices`. It waits for the device."""
    new_parameters = [parameters[index] for index in parameter_indices]
    _check_parameters(model, new_parameters)
    lookup_tables = {
        id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    }
    # The model's other parameters show whether it is trained, even if they are frozen.
    new_ids = set(map(id, new_parameters))
    others = [tensor for tensor in model.parameters() if id(tensor) not in new_ids and _is_readable(tensor)]
    planner = _native.WhiteningPlanner()
    for parameter in new_parameters + others:
        planner.add_parameter(parameter.shape, id(parameter) in lookup_tables, partial(_read_rows, parameter))

    max_entry_count = None
    if settings.memory is not None:
        trained_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        share = sum(parameter.numel() for parameter in new_parameters) / max(trained_count, 1)
        max_entry_count = int(settings.memory * 1e6 * min(share, 1) / dtype.itemsize)
    blocks = planner.add_blocks(
        controller,
        len(new_parameters),
        max_entry_count=max_entry_count,
        forward_cost=forward_cost,
        is_accelerated=new_parameters[0].device.type != "cpu",
        basis_update_period=settings.refresh_every,
        is_local=is_local,
    )
    pairs = zip(parameter_indices, blocks, strict=True)
    return [Block(index, parameter_index, tuple(tilings), is_local) for parameter_index, (index, tilings) in pairs]


def _is_readable(parameter: Tensor) -> bool:
    if isinstance(parameter, nn.UninitializedParameter):
        return False
    is_plain = type(parameter.data) is Tensor or is_sharded(parameter)
    return is_plain and parameter.is_floating_point() and parameter.numel() > 0 and not parameter.is_meta


def _read_rows(parameter: Tensor, row_count: int, stride: int) -> NDArray[np.float64]:
    return gather_full_tensor(parameter.detach()).reshape(row_count, -1)[::stride].cpu().double().numpy()


def _check_parameters(model: nn.Module, parameters: Sequence[Tensor]) -> None:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ValueError("FullyShardedDataParallel flattens the parameters: use FSDP2's fully_shard instead")
    for parameter in parameters:
        if not _is_readable(parameter):
            raise ValueError(
                f"a trained parameter is a {type(parameter.data).__name__} of {parameter.dtype}: natgrad cannot train "
                "complex or quantized parameters. Freeze it, or store it as a real tensor"
            )
