"""The core's `Probe`: provides one step's gradient, and evaluates and applies a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from natgrad.torch._backend import Scalar, TorchBackend
from natgrad.torch._compat import foreach_mul, foreach_norm
from natgrad.torch._curvature.batch import Batch
from natgrad.torch._precision import HALF_TYPES, add_rounding_noise, upcast_to_float32
from natgrad.torch._random import create_generator
from natgrad.torch._settings import DEFAULTS
from natgrad.torch._tracing.replay import Replay

# A finite difference moves the parameters by this fraction of their norm, which is far above float32 rounding.
_RELATIVE_DIFFERENCE_STEP: float = DEFAULTS["relative_difference_step"]


class ParameterUpdateScale(NamedTuple):
    # The parameter's `lr` divided by the largest `lr`.
    lr_ratio: float
    # The fraction by which the parameter shrinks in this step.
    weight_decay: float


@dataclass
class Probe:
    """Rust uses `batch`, `loss` and the public methods by name."""

    batch: Batch
    backend: TorchBackend
    loss: float
    gradients: Mapping[int, Tensor]
    # Multiplies the gradients, to match the scale of the batch's Fisher.
    gradient_scale: float
    # Has only the parameters whose `lr` is positive.
    update_scales: Mapping[int, ParameterUpdateScale]
    # Seeds stochastic rounding, and is the same on every rank.
    seed: int

    def gradient(self) -> list[Tensor]:
        matrices = self.batch.layout.gather(self.gradients)
        return matrices if self.gradient_scale == 1 else foreach_mul(matrices, self.gradient_scale)

    def compute_block_norms(self) -> list[Scalar]:
        """Returns the norm of each block's parameters. The groups of a parameter get equal norms."""
        layout = self.batch.layout
        indices = sorted(layout.parameter_indices)
        squares = torch.stack(foreach_norm([layout.parameters[index] for index in indices])).double().square()
        scalars: Sequence[Scalar] = squares.unbind() if self.backend.keeps_scalars_on_device else squares.tolist()
        squared_norms = dict(zip(indices, scalars, strict=True))
        return [
            (sum(squared_norms[index] for index in block.parameter_indices) / block.group_count) ** 0.5
            for block in layout.blocks
        ]

    def _average_over_ranks(self, *sums: Tensor) -> list[Scalar]:
        means = self.batch.process_group.all_reduce_mean(torch.stack(sums).double() * self.batch.weight)
        return [self.backend.to_scalar(mean) for mean in means]

    def _compute_moved_values(
        self, directions: Mapping[int, Tensor], step_sizes: Mapping[int, Scalar]
    ) -> dict[int, Tensor]:
        weights = {index: upcast_to_float32(self.batch.layout.parameters[index].detach()) for index in step_sizes}
        return {
            index: weight - (directions[index] * step_sizes[index]).to(weight.dtype)
            for index, weight in weights.items()
        }

    def compute_curvature(self, direction: Sequence[Tensor], must_be_exact: bool) -> Scalar:
        """Returns dᵀFd. Unless `must_be_exact`, it uses the samples of sample space or a finite difference."""
        batch = self.batch
        if batch.samples and not must_be_exact:
            return self._compute_sample_curvature(direction)
        directions, forms = batch.layout.scatter(direction), []
        if not must_be_exact:
            weights = [upcast_to_float32(batch.layout.parameters[index].detach()) for index in directions]
            weight_norm, direction_norm = _compute_total_norm(weights), _compute_total_norm(direction)
            step_size = _RELATIVE_DIFFERENCE_STEP * weight_norm.clamp_min(1) / direction_norm.clamp_min(1e-30)
            moved_values = self._compute_moved_values(directions, dict.fromkeys(directions, step_size))
        for replay, _ in batch.losses:
            if must_be_exact:
                jvps = replay.compute_jvp({index: d.to(replay.leaves[index].dtype) for index, d in directions.items()})
            else:
                moved_terms = Replay(replay.trace, batch.layout.parameters, moved_values).terms
                jvps = [
                    (term.detached_values - moved.detached_values) / step_size
                    for term, moved in zip(replay.terms, moved_terms, strict=True)
                ]
            forms += [term.compute_quadratic_form(jvp) for term, jvp in zip(replay.terms, jvps, strict=True)]
        return self._average_over_ranks(torch.stack(forms).sum())[0]

    def _compute_sample_curvature(self, direction: Sequence[Tensor]) -> Scalar:
        jvps = []
        for layer_io in self.batch.samples:
            pairs = zip(layer_io, direction, strict=True)
            block_jvps = [(io.activations.mm(matrix) * io.output_gradients).sum(1) for io, matrix in pairs if io]
            jvps.append(torch.stack(block_jvps).sum(0))
        return self.backend.to_scalar(torch.stack(jvps).square().sum() / self.batch.rows)

    def propose_step(self, step_size: Scalar, direction: Sequence[Tensor]) -> None:
        self._step_size, self._directions = step_size, self.batch.layout.scatter(direction)

    def try_step(self) -> tuple[Scalar, Scalar]:
        """Returns the proposed step's change in the loss, and its KL divergence."""
        step_sizes = {index: self._step_size * scale.lr_ratio for index, scale in self.update_scales.items()}
        moved_values = self._compute_moved_values(self._directions, step_sizes)
        loss_changes, divergences = [], []
        for replay, _ in self.batch.losses:
            moved = Replay(replay.trace, self.batch.layout.parameters, moved_values)
            # A mean over no targets is NaN, both before and after the step.
            loss_changes.append((moved.loss.detach() - replay.loss.detach()).where(replay.loss.isfinite(), 0).sum())
            pairs = zip(replay.terms, moved.terms, strict=True)
            divergences += [term.compute_kl(moved_term.detached_values) for term, moved_term in pairs]
        loss_change, kl = self._average_over_ranks(
            torch.stack(loss_changes).sum().double(), torch.stack(divergences).sum().double()
        )
        return loss_change, kl

    def accept_step(self) -> None:
        """Applies the proposed step and the weight decay to the parameters."""
        # The core has just synchronized with the device, so this conversion does not wait.
        step_size, generator = float(self._step_size), None
        for index, (lr_ratio, weight_decay) in self.update_scales.items():
            parameter = self.batch.layout.parameters[index]
            weights = upcast_to_float32(parameter)
            if weight_decay:
                weights.mul_(1 - weight_decay)
            weights.sub_(self._directions[index], alpha=step_size * lr_ratio)
            if parameter.dtype in HALF_TYPES:
                generator = generator or create_generator(parameter.device, self.seed)
                parameter.copy_(add_rounding_noise(weights, parameter.dtype, generator))


def _compute_total_norm(tensors: Sequence[Tensor]) -> Tensor:
    norm: Tensor = torch.stack(foreach_norm(tensors)).norm()
    return norm
