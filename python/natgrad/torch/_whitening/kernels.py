"""The core's `StackBackend` as batched PyTorch calls, none of which waits for the device.

`linalg/stack/mod.rs` defines each method. For n blocks, the tensors have these shapes:

    scalars  [n, 1, 1]       matrices  [n, rows, columns]
    vectors  [n, rows, 1] on the left and [n, 1, columns] on the right
    tiles    [n, tile_count, tile_dim, tile_dim]
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Tilings = tuple[tuple[int, int], ...]
"""The dimension and the tile dimension of the rows, and those of the columns."""

_LEFT, _RIGHT = 0, 1
# Products with smaller tiles are limited by memory bandwidth, and would gain nothing from half precision.
_MIN_BFLOAT16_TILE_DIM = 256


def compute_norms(x: Tensor, order: int = 2) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, order, dim=(1, 2), keepdim=True)
    return norms


def divide_bounded(numerator: Tensor, denominator: Tensor, min_denominator: Tensor) -> Tensor:
    return numerator / denominator.maximum(min_denominator)


class StackKernels:
    def __init__(self, tilings: Tilings, dtype: torch.dtype, device: torch.device) -> None:
        self.tilings = tilings
        self._dims, self._tile_dims = [dim for dim, _ in tilings], [tile_dim for _, tile_dim in tilings]
        self._paddings = [-dim % tile_dim for dim, tile_dim in tilings]
        # The rounding error of a gradient from autocast is as large as that of a rotation in bfloat16.
        use_bfloat16 = (
            device.type == "cuda"
            and dtype == torch.float32
            and max(self._tile_dims) >= _MIN_BFLOAT16_TILE_DIM
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self._dtype, self._product_dtype = dtype, torch.bfloat16 if use_bfloat16 else dtype

    def _split_tiles(self, side: int, x: Tensor) -> Tensor:
        """Returns the rows of each tile on the left, or its columns on the right, as one batch of matrices."""
        (count, rows, columns), tile_dim = x.shape, self._tile_dims[side]
        if x.shape[1 + side] == tile_dim:
            return x
        if side == _LEFT:
            return x.reshape(-1, tile_dim, columns)
        return x.reshape(count, rows, -1, tile_dim).transpose(1, 2).reshape(-1, rows, tile_dim)

    def _multiply_side(self, side: int, x: Tensor, tiles: Tensor, is_inverse: bool = False) -> Tensor:
        if self._tile_dims[side] == 1:
            return x
        parts, factors = self._split_tiles(side, x), tiles.flatten(0, 1).to(x.dtype)
        if is_inverse == (side == _RIGHT):
            factors = factors.mT
        product = factors.bmm(parts) if side == _LEFT else parts.bmm(factors)
        if parts is x:
            return product
        if side == _RIGHT:
            product = product.view(len(x), -1, *parts.shape[1:]).transpose(1, 2)
        return product.reshape(x.shape)

    def _multiply_sides(self, x: Tensor, bases: Sequence[Tensor], is_inverse: bool) -> Tensor:
        x = self._multiply_side(_LEFT, x.to(self._product_dtype), bases[_LEFT], is_inverse)
        return self._multiply_side(_RIGHT, x, bases[_RIGHT], is_inverse).to(self._dtype)

    def rotate(self, x: Tensor, scale: Tensor, bases: Sequence[Tensor]) -> Tensor:
        """It overwrites `x`. A scale of 0 gives zeros even where `x` is not finite."""
        x = x.mul_(scale).nan_to_num_(0)
        if any(self._paddings):
            x = functional.pad(x, (0, self._paddings[_RIGHT], 0, self._paddings[_LEFT]))
        return self._multiply_sides(x, bases, is_inverse=False)

    def subtract_rotated(
        self, subtract: Callable[[Tensor], object], x: Tensor, scale: Tensor, bases: Sequence[Tensor]
    ) -> None:
        """The parameters are no stack, so they are represented by a function that subtracts one from them."""
        update = self._multiply_sides(x.mul_(scale), bases, is_inverse=True)
        subtract(update[:, : self._dims[_LEFT], : self._dims[_RIGHT]] if any(self._paddings) else update)

    def rotate_side(self, side: int, x: Tensor, tiles: Tensor) -> None:
        x.copy_(self._multiply_side(side, x, tiles))

    def average_squares(self, averages: Sequence[Tensor], weight: float, x: Tensor, scales: Sequence[Tensor]) -> None:
        squares = x.square()
        averages[_LEFT].baddbmm_(squares, scales[_RIGHT].mT, beta=1 - weight, alpha=weight)
        averages[_RIGHT].baddbmm_(scales[_LEFT].mT, squares, beta=1 - weight, alpha=weight)

    def average_gram(self, side: int, tiles: Tensor, weight: float, x: Tensor, scale: Tensor) -> None:
        parts = self._split_tiles(side, (x * scale.sqrt()).to(self._product_dtype))
        gram = parts.bmm(parts.mT) if side == _LEFT else parts.mT.bmm(parts)
        tiles.lerp_(gram.view(tiles.shape).to(tiles.dtype), weight)

    def average_and_scale(
        self, average: Tensor, weights: Sequence[float], x: Tensor, scales: Sequence[Tensor]
    ) -> list[Tensor]:
        roots = (scales[_RIGHT] if self._dims[_LEFT] == 1 else scales[_LEFT] * scales[_RIGHT]).sqrt()
        scaled_average = average * roots
        average.lerp_(x, weights[0])
        x.mul_(roots)
        inner_product = torch.mul(scaled_average, x, out=roots).sum((1, 2), keepdim=True)
        norms = [compute_norms(scaled_average), compute_norms(x), compute_norms(x, 4), inner_product]
        return [*norms, compute_norms(x.lerp_(scaled_average, 1 - weights[1]))]

    def invert_normalized(self, out: Tensor, x: Tensor, shift: float) -> None:
        mean = x.mean((1, 2), keepdim=True)
        torch.div(mean, x.add(mean, alpha=shift), out=out).nan_to_num_(1, 1)

    divide_bounded = staticmethod(divide_bounded)

    def shift_and_sort(self, x: Tensor, shift: float) -> Tensor:
        diagonal = x.diagonal(dim1=2, dim2=3).unsqueeze(2)
        shifted = x / diagonal.mean(3, keepdim=True).clamp_min_(torch.finfo(torch.float32).tiny)
        shifted.diagonal(dim1=2, dim2=3).add_(shift)
        return shifted.gather(3, diagonal.argsort(dim=3, descending=True, stable=True).expand_as(x))

    def orthonormalize(self, x: Tensor, fallback: Tensor) -> Tensor:
        columns = x.double()
        root, _ = torch.linalg.cholesky_ex(self.multiply_tiles(columns, True, columns))
        basis = torch.linalg.solve_triangular(root.mT, columns, upper=True, left=False).to(x.dtype)
        # A failed factorization leaves columns that are not finite or not of unit length.
        is_valid = (basis.square().sum(2, keepdim=True) - 1).abs().amax(3, keepdim=True) < 0.01
        result: Tensor = basis.where(is_valid, fallback)
        return result

    def multiply_tiles(self, a: Tensor, is_transposed: bool, b: Tensor) -> Tensor:
        return (a.mT if is_transposed else a).flatten(0, 1).bmm(b.flatten(0, 1)).view(b.shape)

    def copy_diagonal(self, out: Tensor, tiles: Tensor) -> None:
        out.copy_(tiles.diagonal(dim1=2, dim2=3).clamp_min(0).reshape(out.shape))

    def copy(self, out: Tensor, x: Tensor) -> None:
        out.copy_(x)
