"""Steps on CPU tensors. Rust reads and writes their memory in place, through NumPy views."""

from collections.abc import Mapping, Sequence

import torch
from torch.autograd.graph import increment_version

from natgrad import _native
from natgrad.torch._compat import foreach_mul_
from natgrad.torch._whitening.stack import Stack, StackSlice
from natgrad.torch._whitening.update import StepInputs, subtract_updates

BasisUpdate = tuple[int, float]
"""The fields of the core's `BasisUpdate`."""


def take_step(
    controller: _native.WhiteningController, stacks: Sequence[Stack], inputs: StepInputs, dtype: torch.dtype
) -> bool:
    """Returns False, and changes nothing, if a gradient is not finite."""
    arguments, updated_indices, negated_updates = [], [], {}
    for stack in stacks:
        for block, state in zip(stack.blocks, stack.host_states, strict=True):
            if (gradient := inputs.gradients.get(index := block.index)) is None:
                continue
            parameter = inputs.parameters[index]
            if parameter.dtype == dtype and parameter.is_contiguous():
                if parameter.data_ptr() % dtype.itemsize:
                    # A memory-mapped safetensors file may have its weights at addresses that Rust cannot read.
                    parameter.data = parameter.data.clone()
                updated_indices.append(index)
                out = parameter.detach()
            else:
                negated_updates[index] = out = torch.zeros(parameter.shape, dtype=dtype, device="cpu")
            if gradient.dtype != dtype or gradient.requires_grad or not gradient.is_contiguous():
                gradient = gradient.detach().to(dtype).contiguous()
            arguments.append((index, inputs.learning_rates[index], out.numpy(), gradient.numpy(), state))
    if not controller.take_host_step(arguments, dtype == torch.float64, inputs.phase, torch.get_num_threads()):
        return False
    increment_version([inputs.parameters[index] for index in updated_indices])
    if indices := [index for index in updated_indices if inputs.decays[index]]:
        foreach_mul_([inputs.parameters[index] for index in indices], [1 - inputs.decays[index] for index in indices])
    for index, update in negated_updates.items():
        subtract_updates([inputs.parameters[index]], update.neg_(), [inputs.decays[index]], 1.0, inputs.seed + index)
    return True


def update_bases(batches: Sequence[StackSlice], updates: Mapping[int, BasisUpdate], dtype: torch.dtype) -> None:
    arguments = [
        (state, updates[block.index])
        for batch in batches
        for block, state in zip(batch.blocks, batch.stack.host_states[batch.start : batch.stop], strict=True)
    ]
    _native.WhiteningController.update_host_bases(arguments, dtype == torch.float64, torch.get_num_threads())
