"""Steps by batched PyTorch calls. A step's measurements reach the host asynchronously, and size the next step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from natgrad import _native
from natgrad.torch._whitening.host import BasisUpdate
from natgrad.torch._whitening.kernels import compute_norms, divide_bounded
from natgrad.torch._whitening.sharding import Sharding
from natgrad.torch._whitening.stack import Stack, StackSlice
from natgrad.torch._whitening.update import StepInputs, subtract_updates

# The gradient's norm, and the fields of the core's `Norms`.
_MEASUREMENT_COUNT = 6


@dataclass
class PendingMeasurements:
    """The measurements of one step, on their way to the host."""

    indices: list[int]
    values: Tensor
    event: torch.Event | None
    phase: tuple[bool, bool]

    def record(self, controller: _native.WhiteningController) -> bool:
        """Waits for them and gives them to the controller. Returns False if a gradient was not finite."""
        if self.event is not None:
            self.event.synchronize()
        values = self.values.numpy()
        if is_finite := bool(abs(values).max() < float("inf")):
            controller.record_step(self.indices, values.tolist(), self.phase)
        return is_finite


def take_step(
    controller: _native.WhiteningController,
    stacks: Sequence[Stack],
    inputs: StepInputs,
    dtype: torch.dtype,
    sharding: Sharding | None,
) -> PendingMeasurements:
    """If a gradient is not finite, all gradients count as zeros and the parameters stay unchanged."""
    device, step_counts = next(iter(inputs.parameters.values())).device, controller.list_step_counts()
    keys = {index: step_counts[index] for index in inputs.gradients}
    batches = [batch for stack in stacks for batch in stack.split_into_batches(keys)]
    indices = [block.index for batch in batches for block in batch.blocks]
    gradients = inputs.gradients if sharding is None else sharding.gather_gradients(inputs.gradients, indices)
    stacked_gradients = [_stack_gradients(batch, gradients, dtype) for batch in batches]
    del gradients
    norms = torch.cat(
        [compute_norms(stack).to(device) for stack in stacked_gradients] or [_create_empty(dtype, device)]
    )
    total_norm = norms.sum() if sharding is None else sharding.sum_over_ranks(norms.sum())
    is_finite = total_norm < float("inf")

    bounds = controller.compute_bounds([(index, inputs.learning_rates[index]) for index in indices])
    threshold, clipping_norm, update_norm, min_direction_norm = _upload(bounds, dtype, device).unbind(1)
    gradient_scale = divide_bounded(threshold, norms, clipping_norm).where(is_finite, 0)
    sizes = [len(batch.blocks) for batch in batches]
    scalars = [
        values.split_with_sizes(sizes) for values in (gradient_scale, update_norm * is_finite, min_direction_norm)
    ]

    full_updates: dict[int, Tensor] = {}
    results = []
    for batch, *batch_scalars in zip(batches, *scalars, strict=True):
        subtract = (
            _create_subtraction(batch, inputs, is_finite) if sharding is None else partial(_keep, full_updates, batch)
        )
        stack, first_index = batch.stack, batch.blocks[0].index
        batch_scalars = [values.to(stack.device) for values in batch_scalars]
        state, gradient = batch.list_tensors(), stacked_gradients.pop(0)
        result = controller.take_device_step(first_index, stack.kernels, state, subtract, gradient, batch_scalars)
        results.append([values.to(device) for values in result])
    columns = [torch.cat(column) for column in zip(*results, strict=True)] or [norms] * (_MEASUREMENT_COUNT - 1)
    values = torch.cat([norms, *columns], 1).view(-1, _MEASUREMENT_COUNT)
    if sharding is not None:
        sharding.scatter_updates(inputs, full_updates, dtype, is_finite)
        indices, values = list(inputs.gradients), sharding.merge_rows(values, indices, list(inputs.gradients))
    host_values = values.to("cpu", non_blocking=True)
    event = None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()
    return PendingMeasurements(indices, host_values, event, inputs.phase)


def update_bases(batches: Sequence[StackSlice], updates: Mapping[int, BasisUpdate]) -> None:
    for batch in batches:
        update = updates[batch.blocks[0].index]
        _native.WhiteningController.update_device_bases(batch.stack.kernels, batch.list_tensors(), update)


def _create_empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, 1, 1, dtype=dtype, device=device)


def _stack_gradients(batch: StackSlice, gradients: Mapping[int, Tensor], dtype: torch.dtype) -> Tensor:
    stacked = torch.stack([gradients[block.index] for block in batch.blocks]).to(dtype)
    return stacked.reshape(len(stacked), *(dim for dim, _ in batch.stack.tilings))


def _upload(bounds: list[list[float]], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device."""
    values = torch.tensor(bounds, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return values.to(device, non_blocking=True).view(-1, 4, 1, 1)


def _create_subtraction(batch: StackSlice, inputs: StepInputs, is_finite: Tensor) -> Callable[[Tensor], None]:
    indices = [block.index for block in batch.blocks]
    parameters, decays = [inputs.parameters[index] for index in indices], [inputs.decays[index] for index in indices]
    is_enabled = is_finite.to(batch.stack.device)
    return partial(subtract_updates, parameters, decays=decays, is_enabled=is_enabled, seed=inputs.seed + indices[0])


def _keep(full_updates: dict[int, Tensor], batch: StackSlice, updates: Tensor) -> None:
    full_updates.update(zip((block.index for block in batch.blocks), updates.unbind(), strict=True))
