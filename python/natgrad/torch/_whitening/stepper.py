"""The optimizer's gradient-only path: keeps the blocks and their state, and runs each step on the host or a device."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from natgrad import _native
from natgrad.torch._compat import disable_autocast
from natgrad.torch._settings import DEFAULTS, Settings
from natgrad.torch._step import Step
from natgrad.torch._whitening import device, host
from natgrad.torch._whitening.forward_cost import ForwardCostCounter
from natgrad.torch._whitening.planning import plan_blocks
from natgrad.torch._whitening.replication import find_local_indices, get_process_group, share_basis_updates
from natgrad.torch._whitening.sharding import Sharding
from natgrad.torch._whitening.stack import Block, Stack, create_stacks
from natgrad.torch._whitening.update import StepInputs

# Whitening measures no KL divergence, and has no absolute damping.
_TAKEN, _NOT_FINITE = Step("taken", math.nan, 0, 0.0), Step("not-finite", 0.0, 0, 0.0)

BlockStates = dict[int, dict[str, Tensor]]
"""The tensors of each block, by the index of its parameter."""


def has_native_kernels(device: torch.device) -> bool:
    """Whether Rust can work on that device's memory."""
    return device.type == "cpu"


def _describe_storage(parameters: Sequence[Tensor], blocks: Sequence[Block]) -> list[object]:
    return [(parameters[block.parameter_index].dtype, parameters[block.parameter_index].device) for block in blocks]


class WhiteningStepper:
    """Takes steps from `.grad` alone.

    Attributes:
        blocks: The parameters that have a state on some rank, in the controller's order.
        forward_cost: The multiply-adds of the forward passes before the first step, if they are known.
        revision: Changes whenever the tensors of the state are allocated.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self.settings = model, settings
        self.controller = _native.WhiteningController(settings.momentum)
        self.blocks: list[Block] = []
        self.forward_cost: float | None = None
        self.revision = 0
        self._cost_counter = ForwardCostCounter(model)
        self._blocks_by_parameter: dict[int, Block] = {}
        self._stacks: list[Stack] = []
        self._storage: list[object] = []
        self._dtype, self._is_on_host = torch.float32, True
        self._sharding: Sharding | None = None
        self._pending: device.PendingMeasurements | None = None

    def close(self) -> None:
        """Removes the hooks that count the forward passes."""
        self._cost_counter.close()

    def finish_step(self) -> Step | None:
        """Returns the result of a step on a device, unless it was returned before. It waits for that step."""
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        return _TAKEN if pending.record(self.controller) else _NOT_FINITE

    def step(
        self, parameters: Sequence[Tensor], groups: Sequence[dict[str, Any]], phase: tuple[bool, bool]
    ) -> Step | None:
        """Returns None if the step is running on a device. `finish_step` must then be called before anything else."""
        with torch.no_grad(), disable_autocast():
            self.close()
            inputs = self._collect_inputs(parameters, groups, phase)
            if _describe_storage(parameters, [stack.blocks[0] for stack in self._stacks]) != self._storage:
                self.load_blocks(parameters, self.blocks, self.get_block_states())
            basis_updates = self.controller.find_basis_updates(list(inputs.gradients))
            if not self._is_on_host:
                self._pending = device.take_step(self.controller, self._stacks, inputs, self._dtype, self._sharding)
            elif not host.take_step(self.controller, self._stacks, inputs, self._dtype):
                return _NOT_FINITE
            if basis_updates:
                self._update_bases(basis_updates)
        return _TAKEN if self._is_on_host else None

    def _collect_inputs(
        self, parameters: Sequence[Tensor], groups: Sequence[dict[str, Any]], phase: tuple[bool, bool]
    ) -> StepInputs:
        step_count = sum(self.controller.list_step_counts())
        inputs = StepInputs({}, {}, {}, {}, phase, hash((self.settings.seed, step_count)))
        parameter_index = 0
        for group in groups:
            learning_rate = float(group["lr"])
            decay = learning_rate * group["weight_decay"] * DEFAULTS["adamw_lr"]
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None and parameter.numel():
                    if parameter_index not in self._blocks_by_parameter:
                        self._add_blocks(parameters)
                    index = self._blocks_by_parameter[parameter_index].index
                    inputs.parameters[index] = parameter
                    inputs.gradients[index] = gradient.to_dense() if gradient.is_sparse else gradient
                    inputs.learning_rates[index], inputs.decays[index] = learning_rate, decay
                parameter_index += 1
        return inputs

    def _add_blocks(self, parameters: Sequence[Tensor]) -> None:
        """Adds every trained parameter that has no block yet."""
        indices = [
            index
            for index, parameter in enumerate(parameters)
            if index not in self._blocks_by_parameter
            and (parameter.requires_grad or parameter.grad is not None)
            and not isinstance(parameter, nn.UninitializedParameter)
            and parameter.numel()
        ]
        wrapper, sharding = self._cost_counter.find_ddp_module(), Sharding.detect(parameters)
        if not self.blocks:
            group = sharding.group if sharding else get_process_group(wrapper)
            self.forward_cost = self._cost_counter.compute_cost(group, parameters[indices[0]].device)
        dtype, blocks = _select_dtype([parameters[index] for index in indices]), []
        plan = partial(plan_blocks, self.controller, self._model, parameters, self.settings, dtype, self.forward_cost)
        # Replicated parameters are planned alone, so that their plan is the same on all ranks.
        local_indices = find_local_indices(wrapper, parameters)
        for is_local in (False, True):
            if selected := [index for index in indices if (index in local_indices) == is_local]:
                blocks += plan(selected, is_local)
        self.load_blocks(parameters, self.blocks + blocks, self.get_block_states())

    def load_blocks(self, parameters: Sequence[Tensor], blocks: list[Block], states: BlockStates) -> None:
        """Allocates the state of `blocks` beside their parameters, and copies `states` into it."""
        self.blocks, self._blocks_by_parameter = blocks, {block.parameter_index: block for block in blocks}
        trained = [parameters[block.parameter_index] for block in blocks]
        self._dtype, self._sharding = _select_dtype(trained), Sharding.detect(parameters)
        self._is_on_host = self._sharding is None and all(has_native_kernels(tensor.device) for tensor in trained)
        if self._sharding is not None:
            self._sharding.parameter_indices = [block.parameter_index for block in blocks]
            blocks = [block for block in blocks if self._sharding.is_owner(block.parameter_index)]
        with torch.inference_mode(False):
            self._stacks = create_stacks(blocks, parameters, self._dtype)
        self._storage = _describe_storage(parameters, [stack.blocks[0] for stack in self._stacks])
        for parameter_index, tensors in self.get_block_states().items():
            for name in tensors if parameter_index in states else ():
                tensors[name].copy_(states[parameter_index][name])
        self.revision += 1

    def get_block_states(self) -> BlockStates:
        """Returns views of the state that this rank holds."""
        return {
            block.parameter_index: stack.get_block_state(offset)
            for stack in self._stacks
            for offset, block in enumerate(stack.blocks)
        }

    def _update_bases(self, updates: Mapping[int, host.BasisUpdate]) -> None:
        stacks = (stack for stack in self._stacks if stack.blocks[0].has_dense_factor)
        batches = [batch for stack in stacks for batch in stack.split_into_batches(updates)]
        if self._is_on_host:
            update_bases = partial(host.update_bases, updates=updates, dtype=self._dtype)
        else:
            update_bases = partial(device.update_bases, updates=updates)
        group = get_process_group(self._cost_counter.find_ddp_module())
        if group is not None and group.size() > 1:
            share_basis_updates([batch for batch in batches if not batch.blocks[0].is_local], update_bases, group)
            batches = [batch for batch in batches if batch.blocks[0].is_local]
        update_bases(batches)


def _select_dtype(parameters: Sequence[Tensor]) -> torch.dtype:
    return torch.float64 if any(parameter.dtype == torch.float64 for parameter in parameters) else torch.float32
