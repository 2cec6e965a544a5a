"""The tensor operations of the core's `Backend` trait, which Rust calls by name.

Each returns its result, and may reuse the memory of `out`.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A scalar on the device is a float64 tensor with no dimensions.
Scalar = float | Tensor
Shape = tuple[int, int]

_SCALAR_OPERATIONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")},
    "div": operator.truediv,
}
_ELEMENTWISE_FUNCTIONS = {
    "Reciprocal": Tensor.reciprocal_,
    "Square": Tensor.square_,
    "Root": Tensor.sqrt_,
    "Logarithm": Tensor.log_,
}
# From this dimension on, a Gram matrix is faster to compute by blocks that skip most of one triangle.
_MIN_BLOCKED_GRAM_DIM = 256


def combine(name: str, a: Scalar, b: Scalar) -> Scalar:
    """Applies a binary operation to two scalars, of which at least one is on a device."""
    if name in _SCALAR_OPERATIONS:
        return _SCALAR_OPERATIONS[name](a, b)
    tensor, other = (a, b) if isinstance(a, Tensor) else (b, a)
    assert isinstance(tensor, Tensor)
    if name == "within":
        return (tensor.abs() < other).double()
    # As in Rust, min and max ignore NaN. A host scalar is passed to the kernel as an argument, with no copy.
    return (torch.fmin if name == "min" else torch.fmax)(tensor, torch.as_tensor(other, dtype=torch.float64))


def _is_column_major(x: Tensor) -> bool:
    """A linear layer's block is the transpose of its weight. Results keep that layout, which avoids a slow copy."""
    return x.stride(0) == 1 and x.stride(1) > 1 and len(x) > 1


class TorchBackend:
    """Matrices of one dtype on one device. Scalars stay on the device until `read`, unless it is the CPU."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.epsilon = torch.finfo(dtype).eps
        self.keeps_scalars_on_device = device.type != "cpu"

    def to_scalar(self, value: Tensor) -> Scalar:
        return value.double() if self.keeps_scalars_on_device else float(value)

    def read(self, scalars: Sequence[Scalar]) -> list[float]:
        """Copies scalars to the host, with one synchronization."""
        device_scalars = [scalar for scalar in scalars if isinstance(scalar, Tensor)]
        values = iter(torch.stack(device_scalars).tolist() if device_scalars else ())
        return [next(values) if isinstance(scalar, Tensor) else scalar for scalar in scalars]

    def zeros(self, rows: int, columns: int) -> Tensor:
        return self.full((rows, columns), 0)

    def full(self, shape: Shape, value: float) -> Tensor:
        return torch.full(shape, value, dtype=self.dtype, device=self.device)

    def upload(self, entries: NDArray[np.float64], shape: Shape) -> Tensor:
        return torch.from_numpy(entries).view(shape).to(self.device, self.dtype)

    def download(self, x: Tensor) -> NDArray[np.float64]:
        return x.flatten().to("cpu", torch.float64).numpy()

    def copy(self, out: Tensor, offset: int, x: Tensor, start: int, end: int) -> Tensor:
        out = out.contiguous()
        out.view(-1)[offset : offset + end - start] = x.reshape(-1)[start:end]
        return out

    def submatrix(self, x: Tensor, corner: Shape, shape: Shape) -> Tensor:
        return x.narrow(0, corner[0], shape[0]).narrow(1, corner[1], shape[1])

    def copy_submatrix(self, out: Tensor | None, shape: Shape, corner: Shape, x: Tensor) -> Tensor:
        if out is None:
            out = self.zeros(*shape[::-1]).T if _is_column_major(x) else self.zeros(*shape)
        self.submatrix(out, corner, (x.shape[0], x.shape[1])).copy_(x)
        return out

    def axpby(self, out: Tensor | None, beta: Scalar, scale: Scalar, x: Tensor) -> Tensor:
        """A factor of zero discards its matrix, even if that holds NaN."""
        if out is None or (isinstance(beta, float) and beta == 0):
            out = None
        elif isinstance(beta, Tensor):
            out.mul_(beta).masked_fill_(beta == 0, 0)
        elif beta != 1:
            out.mul_(beta)
        if isinstance(scale, Tensor):
            term = x.mul(scale).masked_fill_(scale == 0, 0)
            return term if out is None else out.add_(term)
        if out is None:
            return x.mul(scale) if scale else torch.zeros_like(x)
        # `alpha` raises if it overflows the dtype.
        return out.add_(x * scale) if abs(scale) > 1e38 else out.add_(x, alpha=scale) if scale else out

    def scale(self, x: Tensor, factor: Scalar) -> Tensor:
        return x if isinstance(factor, float) and factor == 1 else x.mul_(factor)

    def entrywise_product(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def map(self, function: str, x: Tensor, shift: Scalar) -> Tensor:
        return _ELEMENTWISE_FUNCTIONS[function](x + shift)

    def sum(self, x: Tensor) -> Scalar:
        return self.to_scalar(x.sum())

    def min(self, x: Tensor) -> Scalar:
        return self.to_scalar(x.amin())

    def dot(self, a: Tensor, b: Tensor) -> Scalar:
        if _is_column_major(a):
            a, b = a.T, b.T
        return self.to_scalar(a.flatten().dot(b.flatten()))

    def row_dots(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1, keepdim=True)

    def trace(self, x: Tensor) -> Scalar:
        return self.sum(x.diagonal() if x.shape[0] == x.shape[1] else x)

    def diagonal(self, x: Tensor, shape: Shape) -> Tensor:
        return (x.diagonal() if x.shape[0] == x.shape[1] else x).reshape(shape).clone()

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return b.T.mm(a.T).T if _is_column_major(a) or _is_column_major(b) else a.mm(b)

    def transposed_product(self, a: Tensor, b: Tensor) -> Tensor:
        return a.T.mm(b)

    def product_with_transpose(self, a: Tensor, b: Tensor) -> Tensor:
        return a.mm(b.T)

    def outer_products(self, out: Tensor, offset: int, beta: float, a: Tensor, b: Tensor) -> Tensor:
        products = torch.unflatten(a, 0, (len(out), -1)).mT.bmm(torch.unflatten(b, 0, (len(out), -1))).flatten(1)
        destination = out.narrow(1, offset, products.shape[1])
        destination.copy_(products.add_(destination, alpha=beta) if beta else products)
        return out

    def gram(self, x: Tensor, scale: float, shape: Shape) -> Tensor:
        out = x.square().sum(0).view(shape) if shape[0] != shape[1] else self._compute_gram(x)
        return out if scale == 1 else out.mul_(scale)

    def _compute_gram(self, x: Tensor) -> Tensor:
        width = x.shape[1]
        if width < _MIN_BLOCKED_GRAM_DIM or self.device.type != "cpu":
            return x.T.mm(x)
        out, half = x.new_empty(width, width), width // 32 * 16
        left, right = x[:, :half], x[:, half:]
        out[:half, :half], out[half:, half:] = self._compute_gram(left), self._compute_gram(right)
        out[half:, :half] = torch.mm(left.T, right, out=out[:half, half:]).T
        return out

    def kernel(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        out = self.zeros(len(pairs[0][0]), len(pairs[0][0]))
        for a, b in pairs:
            out.addcmul_(a.mm(a.T), b.mm(b.T))
        return out

    def cholesky(self, x: Tensor, shift: Scalar) -> tuple[Tensor, Scalar]:
        """Returns the upper triangular factor, and a status that is nonzero on failure."""
        x.diagonal().add_(shift)
        lower, failure = torch.linalg.cholesky_ex(x.T)
        return lower.T, self.to_scalar((failure != 0) | ~lower.diagonal().sum().isfinite())

    def cholesky_solve(self, x: Tensor, factor: Tensor) -> Tensor:
        return self.solve_triangular(torch.linalg.solve_triangular(factor.T, x, upper=False), factor)

    def solve_triangular(self, x: Tensor, factor: Tensor) -> Tensor:
        solution: Tensor = torch.linalg.solve_triangular(factor, x, upper=True)
        return solution

    def cholesky_inverse(self, factor: Tensor) -> Tensor:
        """`torch.cholesky_inverse` would synchronize with the device, and raise for a failed factorization."""
        identity = torch.eye(len(factor), dtype=self.dtype, device=self.device)
        return self._compute_gram(self.solve_triangular(identity, factor).T)

    def decompose_symmetric(self, x: Tensor, shape: Shape) -> tuple[Tensor, Tensor, Scalar]:
        try:
            values, vectors = torch.linalg.eigh(x)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            return torch.zeros_like(x), self.zeros(*shape), 1.0
        values.masked_fill_(values < self.epsilon * values.amax(), 0)
        return vectors.T.contiguous(), values.view(shape), self.to_scalar(~values.sum().isfinite())
