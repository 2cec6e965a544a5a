"""PyTorch's own AdamW and Muon, and the learning rate schedule. This module needs no package but PyTorch."""

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer, _muon

WARMUP_FRACTION = 0.03
DEFAULT_BETAS = (0.9, 0.999)


def orthogonalize(matrix: Tensor, coefficients: tuple[float, float, float], step_count: int, eps: float) -> Tensor:
    """Muon's Newton-Schulz iteration in float32. Emulated bfloat16 would make this baseline far slower."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, coefficients, step_count, eps).T
    linear, cubic, quintic = coefficients
    x: Tensor = matrix / (matrix.norm() + eps)
    for _ in range(step_count):
        square = x @ x.T
        x = linear * x + (cubic * square + quintic * square @ square) @ x
    return x


def view_as_matrix(tensor: Tensor) -> Tensor:
    """A view with one row for each output channel. `tensor` is contiguous or channels-last."""
    column_count = tensor.numel() // len(tensor)
    return tensor.detach().as_strided((len(tensor), column_count), (column_count, 1))


def create_adamw(model: nn.Module, betas: tuple[float, float] = DEFAULT_BETAS) -> list[Optimizer]:
    return [AdamW(model.parameters(), betas=betas, fused=True)]


def create_muon(model: nn.Module, betas: tuple[float, float] = DEFAULT_BETAS) -> list[Optimizer]:
    """Muon on hidden matrices, and AdamW with `betas` on the rest."""
    if next(model.parameters()).is_cpu and not torch.cpu._is_avx512_bf16_supported():
        vars(_muon)["_zeropower_via_newtonschulz"] = orthogonalize
    excluded = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    excluded.update([m.weight for m in model.modules() if isinstance(m, nn.Linear)][-1:])
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    hidden = {p: name for name, p in trainable.items() if p.ndim >= 2 and "weight" in name and p not in excluded}
    # Muon accepts only matrices, so it gets a view of each convolution kernel.
    kernel_views = {p: nn.Parameter(view_as_matrix(p)) for p in hidden if p.ndim > 2}

    def assign_kernel_gradients(*_: object) -> None:
        for kernel, view in kernel_views.items():
            view.grad = None if kernel.grad is None else view_as_matrix(kernel.grad)

    muon = Muon([kernel_views.get(p, p) for p in hidden], weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    muon.register_step_pre_hook(assign_kernel_gradients)
    return [muon, AdamW([p for p in trainable.values() if p not in hidden], betas=betas, fused=True)]


def step_optimizers(optimizers: list[Optimizer], learning_rate: float) -> None:
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()


def compute_schedule_factor(start: float, end: float, warmup_fraction: float = WARMUP_FRACTION) -> float:
    """A linear warm-up, then a linear decay to zero. The step spans the fractions `start` to `end` of the run."""
    return min(end / warmup_fraction, (1 - start) / (1 - warmup_fraction), 1)
