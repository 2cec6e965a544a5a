"""The optimizer's traced path: records the losses, replays them for curvature, and lets the Rust core take the step."""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from natgrad import _native
from natgrad.torch._backend import TorchBackend
from natgrad.torch._compat import disable_autocast, is_join_enabled, unwrap_compiled
from natgrad.torch._curvature.batch import Batch, ReplayedLosses
from natgrad.torch._curvature.probe import ParameterUpdateScale, Probe
from natgrad.torch._curvature.setup import (
    Setup,
    count_exact_passes,
    create_setup,
    extend_setup,
    fits_sample_space,
    is_small_model,
)
from natgrad.torch._curvature.summary import format_summary
from natgrad.torch._curvature.tiling import fit_tiles, select_inverse_update_period
from natgrad.torch._distributed import ProcessGroup
from natgrad.torch._flags import disable_tf32
from natgrad.torch._settings import DEFAULTS, Settings
from natgrad.torch._step import Step
from natgrad.torch._tracing.external import has_unrecorded_forward_pass
from natgrad.torch._tracing.recorder import BackwardPassRecorder, LossStatistics
from natgrad.torch._tracing.trace import RecordingHook, add_listener, pause_recording, register_hooks, remove_listener

# Weight decay matches AdamW's at its default learning rate.
_ADAMW_LR: float = DEFAULTS["adamw_lr"]
# A layer that the periodic curvature updates have missed for this many steps triggers an extra update.
_MAX_STALE_STEPS: int = DEFAULTS["max_stale_step_count"]

ParameterGroup = dict[str, Any]


@dataclass
class LossScaleState:
    """Step count and running mean squared error, used to normalize the loss."""

    step_count: int = 0
    variance: float | None = None
    max_variance: float = 0.0

    def update_loss_weight(self, statistics: LossStatistics, epsilon: float) -> float:
        """Updates the variance, and returns the factor that converts the loss to nats per predicted variable."""
        if statistics.squared_error_weight:
            batch_variance = statistics.squared_error / statistics.squared_error_weight
            self.max_variance = max(self.max_variance, batch_variance)
            self.variance = batch_variance if self.variance is None else (self.variance + batch_variance) / 2
        # Errors below `epsilon` times the largest error are rounding noise.
        variance = max(self.variance or 0, self.max_variance * epsilon**2, 1e-30)
        return 1 / (statistics.other_weight + statistics.squared_error_weight * variance)


class CoreOptimizer:
    """The Rust optimizer for one `Setup`."""

    def __init__(self, settings: Settings, setup: Setup, parameters: Sequence[Tensor]) -> None:
        self.setup, self.layout = setup, setup.create_layout(parameters)
        self.tilings = fit_tiles(self.layout, settings.memory) if setup.structure == "kfac" else None
        self.inverse_update_period = select_inverse_update_period(self.layout, self.tilings, setup.forward_flops)
        self.backend = TorchBackend(self.layout.dtype, self.layout.device)
        tile_counts = None if self.tilings is None else [tiling.tile_counts for tiling in self.tilings]
        settings = replace(settings, structure=setup.structure, kind=setup.kind)
        self.native = _native.TensorOptimizer(self.backend, self.layout.shapes, tile_counts, settings)

    def restore(self, scalar_state: str, matrices: Sequence[Tensor | None]) -> None:
        """Loads a copy of the result of `native.state()`."""
        device, dtype = self.layout.device, self.layout.dtype
        copies = [None if matrix is None else matrix.to(device, dtype, copy=True) for matrix in matrices]
        self.native.restore(scalar_state, copies)


@dataclass
class FisherState:
    """The part of a `FisherStepper` that is saved."""

    settings: Settings
    loss_scale: LossScaleState = field(default_factory=LossScaleState)
    # For each parameter index, the step of its latest curvature update.
    last_update_steps: dict[int, int] = field(default_factory=dict)
    # Created from the first loss.
    core: CoreOptimizer | None = None


class FisherStepper:
    """Takes natural gradient steps with the Fisher of the recorded losses.

    Attributes:
        state: Assigning a loaded state keeps the hooks attached.
    """

    def __init__(self, settings: Settings) -> None:
        self.state = FisherState(settings)
        self._graph_cache: dict[Any, Any] = {}
        self._recorder = BackwardPassRecorder(list, False)
        self._remove_hooks: Callable[[], object] = lambda: None
        self._ddp_module: DistributedDataParallel | None = None
        self._is_sharded = False

    def attach(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Tensor] | None,
        allow_unknown_terms: bool,
        get_parameters: Callable[[], Sequence[Tensor]],
    ) -> None:
        """Starts recording, until `close` is called or the stepper is deleted. A sharded model gets no hooks."""
        self.close()
        self._recorder = BackwardPassRecorder(get_parameters, allow_unknown_terms)
        is_compiled = unwrap_compiled(model) is not model
        if isinstance(wrapper := unwrap_compiled(model), DistributedDataParallel):
            self._ddp_module, model = wrapper, wrapper.module
        self._is_sharded = _is_sharded(model)
        if self._is_sharded:
            return
        add_listener(self._recorder)
        # Where whitening can take over, a graph break would be the greater harm: it fails `fullgraph=True`.
        hooks = register_hooks(model, records_compiled_calls=is_compiled or not self.state.settings.allows_whitening)
        # A user's loss module may contain a custom autograd Function, which can only be replayed by calling the module.
        if isinstance(loss_fn, nn.Module) and not type(loss_fn).__module__.startswith("torch.nn."):
            hooks += register_hooks(loss_fn)
        self._remove_hooks = weakref.finalize(self, _stop_recording, hooks, self._recorder)

    def close(self) -> None:
        """Removes the hooks and discards the recorded backward passes."""
        self._remove_hooks()
        self._recorder.clear()
        self._ddp_module = None

    def zero_grad(self) -> None:
        """Discards the recorded backward passes. It does not change the gradients."""
        self._recorder.clear()

    @property
    def has_recorded_passes(self) -> bool:
        return bool(self._recorder.traces)

    def summarize(self, model: nn.Module, parameters: Sequence[Tensor]) -> str:
        if self.state.core is None:
            return "The optimizer reads the model's layers from the first loss. Call summary() after the first step."
        return format_summary(self.state.core, model, parameters)

    def is_small_least_squares(self, parameters: Sequence[Tensor]) -> bool:
        """Whether the recorded passes explain the gradients, and `structure="auto"` selects sample space for them.

        It keeps the passes for `step`. Under DistributedDataParallel it is a collective operation, unless `join()`
        is enabled. It raises only the `ValueError` for targets that would broadcast against the outputs.
        """
        ddp_module = self._find_ddp_module()
        if self._is_sharded or (ddp_module is not None and is_join_enabled(ddp_module)):
            return False
        process_group = ProcessGroup(None if ddp_module is None else ddp_module.process_group)
        with _enter_step_context(parameters):
            try:
                losses = self._replay_if_eligible(parameters)
                pass_count = 0 if losses is None else count_exact_passes(losses)
                is_small = losses is not None and fits_sample_space(losses, pass_count, process_group.size)
            # A replay runs the user's code, which may raise anything.
            except Exception:
                is_small = False
            finally:
                for trace in self._recorder.traces:
                    trace.allow_unknown_terms = self._recorder.allow_unknown_terms
        is_small = bool(process_group.all_reduce_mean(torch.tensor(float(is_small), device=parameters[0].device)) == 1)
        for trace in self._recorder.traces:
            trace.check_shapes()
        return is_small

    def _replay_if_eligible(self, parameters: Sequence[Tensor]) -> ReplayedLosses | None:
        """Replays every recorded loss without allowing unknown terms, unless a cheaper check excludes sample space."""
        traces, indices = self._recorder.traces, self._recorder.get_dense_gradients().keys()
        if not (traces and indices and self.state.settings.is_automatic and is_small_model(parameters, indices)):
            return None
        self._check_parameters([parameters[index] for index in indices])
        parameter_ids = set(map(id, parameters))
        if self._recorder.has_unrecorded_gradients() or any(
            has_unrecorded_forward_pass(trace, parameter_ids) for trace in traces
        ):
            return None
        for trace in traces:
            trace.allow_unknown_terms = False
        losses = ReplayedLosses(traces, parameters, 0, {})
        for _ in losses:
            pass
        return losses

    def step(self, parameters: Sequence[Tensor], groups: Sequence[ParameterGroup], decay_factor: float = 1.0) -> Step:
        """Updates the parameters, and discards the recorded passes. `decay_factor` multiplies each group's `lr`."""
        try:
            with _enter_step_context(parameters):
                gradients = self._recorder.get_dense_gradients()
                return (
                    self._step(gradients, parameters, groups, decay_factor) if gradients else Step("none", 0.0, 0, 0.0)
                )
        finally:
            self._recorder.clear()

    def _step(
        self,
        gradients: Mapping[int, Tensor],
        parameters: Sequence[Tensor],
        groups: Sequence[ParameterGroup],
        decay_factor: float,
    ) -> Step:
        state, traces = self.state, self._recorder.traces
        settings, loss_scale = state.settings, state.loss_scale
        if not traces:
            self._check_parameters([parameters[index] for index in gradients])
            raise RuntimeError(
                "the optimizer saw no backward pass since its last step. Call the model that was passed to it as "
                "model(x), not model.forward(x), and then call loss.backward(). If the loop calls a compiled model, "
                "pass that one. A custom autograd Function on the outputs must be inside the model, or inside a "
                "module that is passed as loss_fn"
            )
        process_group = self._get_process_group()
        statistics = self._recorder.compute_statistics(process_group)
        if not all(map(math.isfinite, statistics)) or statistics.total_weight == 0:
            return Step("not-finite", 0.0, 0, 0.0)

        seed = hash((settings.seed, loss_scale.step_count))
        needs_products = not settings.is_automatic or settings.structure == "matrix-free"
        losses = ReplayedLosses(traces, parameters, hash((seed, process_group.rank)), self._graph_cache, needs_products)
        core = self._prepare_core(gradients, losses, process_group)
        weight, gradient_scale = self._compute_scales(statistics, core.backend.epsilon)
        batch = Batch(
            losses,
            core.layout,
            core.setup.structure,
            weight / statistics.retained_fraction,
            is_exact=not settings.is_automatic,
            process_group=process_group,
            inactive_blocks=_find_inactive_blocks(core, gradients),
        )
        lr, update_scales = _compute_update_scales(groups, gradients)
        probe = Probe(batch, core.backend, statistics.loss * weight, gradients, gradient_scale, update_scales, seed)
        oldest_update_step = min(state.last_update_steps[index] for index in gradients)
        result = core.native.step(
            probe,
            lr=lr * decay_factor,
            inverse_update_period=core.inverse_update_period,
            variable_count=statistics.variable_count,
            row_count=statistics.row_count,
            variance=1 / (weight * statistics.total_weight),
            has_stale_layer=loss_scale.step_count - oldest_update_step > _MAX_STALE_STEPS,
        )
        if batch.has_updated_curvature:
            state.last_update_steps.update(dict.fromkeys(gradients, loss_scale.step_count))
        loss_scale.step_count += 1
        return Step(*result)

    def _compute_scales(self, statistics: LossStatistics, epsilon: float) -> tuple[float, float]:
        """Returns the factor for the loss and its Fisher, and the factor for the gradients."""
        settings, gradient_factor = self.state.settings, statistics.gradient_factor
        if settings.is_automatic:
            weight = self.state.loss_scale.update_loss_weight(statistics, epsilon)
            return weight, weight / gradient_factor
        if settings.rule in ("fixed", "online"):
            # Clipping shortens the step, as in SGD.
            return self._recorder.remove_clipping(gradient_factor), 1.0
        # The other rules compare the change in the loss with the gradient's prediction, so both need the same scale.
        return gradient_factor, 1.0

    def _find_ddp_module(self) -> DistributedDataParallel | None:
        """The model may have been wrapped after `attach`, in which case the recorded calls know the wrapper."""
        recorded = (call.ddp_module for trace in self._recorder.traces for call in trace.calls)
        return next((module for module in recorded if module is not None), self._ddp_module)

    def _get_process_group(self) -> ProcessGroup:
        recorded = (call.ddp_module for call in self._recorder.traces[0].calls)
        if (ddp_module := next((module for module in recorded if module is not None), None)) is None:
            return ProcessGroup()
        process_group = ProcessGroup(ddp_module.process_group)
        if process_group.size > 1 and is_join_enabled(ddp_module):
            raise RuntimeError(
                "DistributedDataParallel.join() is not supported with a Fisher structure, because every rank must "
                "take part in each step. Give all ranks the same number of batches and remove join(), or omit the "
                "arguments structure, kind, rule, damping and kl_limit"
            )
        return process_group

    def _prepare_core(
        self, indices: Collection[int], losses: ReplayedLosses, process_group: ProcessGroup
    ) -> CoreOptimizer:
        """Creates the core optimizer, and recreates it when a parameter has its first gradient."""
        state, core = self.state, self.state.core
        new_indices = [index for index in indices if core is None or index not in core.layout.parameter_indices]
        if new_indices or core is None:
            self._check_parameters([losses.parameters[index] for index in indices])
            setup = core.setup if core else create_setup(losses, new_indices, state.settings, process_group)
            setup = extend_setup(setup, losses, new_indices, state.settings.is_automatic, process_group)
            state.core = core = CoreOptimizer(state.settings, setup, losses.parameters)
            state.last_update_steps = dict.fromkeys(core.layout.parameter_indices, state.loss_scale.step_count)
        return core

    def _check_parameters(self, parameters: Sequence[Tensor]) -> None:
        if len(devices := {str(parameter.device) for parameter in parameters}) > 1:
            raise ValueError(
                f"the parameters are on several devices ({', '.join(sorted(devices))}): move the model to one "
                "device, or use DistributedDataParallel"
            )
        if self._is_sharded or any(tensor.is_complex() or type(tensor.data) is not Tensor for tensor in parameters):
            raise ValueError(
                "a trained parameter is complex, sharded or quantized, which the Fisher structures do not support"
            )


@contextlib.contextmanager
def _enter_step_context(parameters: Sequence[Tensor]) -> Iterator[None]:
    with torch.no_grad(), pause_recording(), disable_autocast(), disable_tf32(parameters[0].device):
        yield


def _stop_recording(hooks: list[RecordingHook], recorder: BackwardPassRecorder) -> None:
    for hook in hooks:
        hook.remove()
    remove_listener(recorder)


def _is_sharded(model: nn.Module) -> bool:
    """A model cannot be sharded unless the module that shards it was imported, and importing one is slow."""
    fsdp, dtensor = sys.modules.get("torch.distributed.fsdp"), sys.modules.get("torch.distributed.tensor")
    if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel | fsdp.FSDPModule) for module in model.modules()):
        return True
    return dtensor is not None and any(isinstance(parameter, dtensor.DTensor) for parameter in model.parameters())


def _find_inactive_blocks(core: CoreOptimizer, gradients: Mapping[int, Tensor]) -> list[int]:
    """Returns the indices of the blocks without a gradient, if the structure can keep their Fisher unchanged."""
    if core.setup.structure not in ("kfac", "ekfac", "diagonal"):
        return []
    return [
        index for index, block in enumerate(core.setup.blocks) if gradients.keys().isdisjoint(block.parameter_indices)
    ]


def _compute_update_scales(
    groups: Sequence[ParameterGroup], indices: Collection[int]
) -> tuple[float, dict[int, ParameterUpdateScale]]:
    """Returns the largest `lr` of these parameters, and the update scale of each whose `lr` is positive."""
    groups_by_index = [group for group in groups for _ in group["params"]]
    lrs = {index: float(groups_by_index[index]["lr"]) for index in indices}
    max_lr = max(lrs.values())
    return max_lr, {
        index: ParameterUpdateScale(lr / max_lr, lr * groups_by_index[index]["weight_decay"] * _ADAMW_LR)
        for index, lr in lrs.items()
        if lr > 0
    }
