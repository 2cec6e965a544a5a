"""Finds each usage of a parameter in an autograd graph, and reads the activations and output gradients there.

Both are matrices with one row for each position. The sum of the rows' outer products is the parameter's gradient.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn import functional

from natgrad.torch._compat import get_optional_saved, get_output_shape, get_saved, get_sequence_number
from natgrad.torch._tracing.graph import (
    RESHAPES,
    VIEWS,
    Node,
    get_child,
    get_input_shape,
    get_operation,
    skip_operations,
)

# A subsample of a usage's items, or all of them.
ItemIndices = Tensor | slice
ALL_ITEMS = slice(None)


class ParameterUsage:
    """The base class is a usage that matches no layer type, so only autograd can compute its gradient."""

    form = "gradient"
    # Whether the parameter's first dimension indexes the outputs, as in nn.Linear.
    is_transposed = False
    group_count = 1
    # For a bias, the node of the matrix product or convolution that it is added to.
    linear_node: Node = None

    def __init__(self, node: Node) -> None:
        self.node = node
        self.output_shape = get_output_shape(node)
        # An item is the unit of subsampling: an image for a convolution, and otherwise a position.
        self.item_count = self.position_count = 1

    def read_activations(self, item_indices: ItemIndices) -> Tensor:
        raise NotImplementedError

    def read_output_gradients(self, gradient: Tensor, item_indices: ItemIndices) -> Tensor:
        """`gradient` is the gradient of the node's output."""
        raise NotImplementedError

    def select_group(self, group: int) -> Self:
        """Returns a copy that reads only the features of one group."""
        raise NotImplementedError


class MatrixProduct(ParameterUsage):
    form = "linear"

    def __init__(
        self, node: Node, operand_name: str, is_left: bool, is_flipped: bool, padding: tuple[int, int]
    ) -> None:
        """`operand_name` is the saved name of the other operand. `padding` counts the parameter's rows before and
        after the slice that this product uses."""
        super().__init__(node)
        self._operand_name, self._is_left, self._padding = operand_name, is_left, padding
        self.is_transposed = is_left != is_flipped
        feature_count = self.output_shape[-2 if is_left else -1]
        self.item_count = self.position_count = math.prod(self.output_shape) // max(1, feature_count)

    def _flatten_positions(self, x: Tensor, item_indices: ItemIndices, is_padded: bool) -> Tensor:
        rows = (x.mT if self._is_left else x).flatten(0, -2)[item_indices]
        return functional.pad(rows, self._padding) if is_padded and any(self._padding) else rows

    def read_activations(self, item_indices: ItemIndices) -> Tensor:
        operand = get_saved(self.node, self._operand_name).detach()
        return self._flatten_positions(operand, item_indices, not self.is_transposed)

    def read_output_gradients(self, gradient: Tensor, item_indices: ItemIndices) -> Tensor:
        return self._flatten_positions(gradient, item_indices, self.is_transposed)


class Convolution(ParameterUsage):
    """A transposed convolution is a convolution with the activations and output gradients exchanged."""

    form = "convolution"

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.is_transposed, self.group_count = not get_saved(node, "transposed"), get_saved(node, "groups")
        self._spatial_shape = self.output_shape[2:] if self.is_transposed else tuple(get_saved(node, "input").shape[2:])
        self.item_count = self.output_shape[0]
        self.position_count = self.item_count * math.prod(self._spatial_shape)
        self._group: int | None = None

    def select_group(self, group: int) -> Self:
        usage = copy.copy(self)
        usage._group = group
        return usage

    def _flatten_positions(self, x: Tensor, item_indices: ItemIndices, as_patches: bool) -> Tensor:
        x = (x if self._group is None else x.chunk(self.group_count, 1)[self._group])[item_indices]
        if not as_patches:
            return x.movedim(1, -1).flatten(0, -2)
        node, count = self.node, len(self._spatial_shape)
        padding, stride, dilation = (
            (sizes * count)[:count]
            for sizes in (get_saved(node, "padding"), get_saved(node, "stride"), get_saved(node, "dilation"))
        )
        x = functional.pad(x, [width for width in reversed(padding) for _ in range(2)])
        for axis, size in enumerate(get_input_shape(node, 1)[2:]):
            x = x.unfold(2 + axis, dilation[axis] * (size - 1) + 1, stride[axis])[..., :: dilation[axis]]
            x = x.narrow(2 + axis, 0, self._spatial_shape[axis])
        return x.movedim(1, 1 + count).flatten(1 + count).flatten(0, -2)

    def read_activations(self, item_indices: ItemIndices) -> Tensor:
        return self._flatten_positions(get_saved(self.node, "input").detach(), item_indices, self.is_transposed)

    def read_output_gradients(self, gradient: Tensor, item_indices: ItemIndices) -> Tensor:
        return self._flatten_positions(gradient, item_indices, not self.is_transposed)


class EmbeddingLookup(ParameterUsage):
    form = "embedding"

    def __init__(self, node: Node, table: Tensor) -> None:
        super().__init__(node)
        self._table, self._indices = table.detach(), get_saved(node, "indices").flatten().long()
        self.item_count = self.position_count = len(self._indices)

    def _compute_non_padding_mask(self, item_indices: ItemIndices) -> Tensor:
        # Without a padding index the node saves -1, which reads as a large unsigned integer.
        mask: Tensor = self._indices[item_indices] != min(get_saved(self.node, "padding_idx"), len(self._table))
        return mask.to(self._table.dtype)

    def read_activations(self, item_indices: ItemIndices) -> Tensor:
        indices = self._indices[item_indices]
        indicators = self._table.new_zeros(len(indices), len(self._table))
        return indicators.scatter_(1, indices[:, None], self._compute_non_padding_mask(item_indices)[:, None])

    def count_lookups(self, item_indices: ItemIndices, mask: Tensor | None) -> Tensor:
        """Returns the diagonal of the activations' Gram matrix, whose other elements are zero."""
        weights = self._compute_non_padding_mask(item_indices)
        weights = weights if mask is None else weights * mask
        return self._table.new_zeros(len(self._table)).index_add_(0, self._indices[item_indices], weights)

    def read_output_gradients(self, gradient: Tensor, item_indices: ItemIndices) -> Tensor:
        return gradient.reshape(self.position_count, -1)[item_indices]


class Broadcast(ParameterUsage):
    """A bias or a scale, treated as a matrix of one row whose activation is 1."""

    form = "vector"

    def __init__(
        self, node: Node, parameter: Tensor, shape: tuple[int, ...], get_factor: Callable[[], Any] | None
    ) -> None:
        """`shape` broadcasts to the output's shape. For a scale, `get_factor` returns the tensor that it multiplies."""
        super().__init__(node)
        self._parameter, self._get_factor = parameter, get_factor
        shape = (1,) * (len(self.output_shape) - len(shape)) + shape
        self._parameter_axes = axes = [axis for axis, size in enumerate(shape) if size > 1]
        # The axes after a channel axis are never the batch axis.
        self._summed_axes = list(range(axes[-1] + 1, len(shape))) if axes and axes[0] > 0 else []
        other_sizes = (size for axis, size in enumerate(self.output_shape) if axis not in axes + self._summed_axes)
        self.item_count = self.position_count = math.prod(other_sizes)

    def read_activations(self, item_indices: ItemIndices) -> Tensor:
        return self._parameter.new_ones(self.position_count, 1)[item_indices]

    def read_output_gradients(self, gradient: Tensor, item_indices: ItemIndices) -> Tensor:
        if self._get_factor is not None:
            with torch.no_grad():
                gradient = gradient * self._get_factor()
        gradient = gradient.sum(self._summed_axes, keepdim=True) if self._summed_axes else gradient
        gradient = gradient.movedim(self._parameter_axes, list(range(-len(self._parameter_axes), 0)))
        return gradient.reshape(self.position_count, -1)[item_indices]


class MatrixVectorProduct(Broadcast):
    """The vector in a matrix-vector product."""

    def __init__(self, node: Node, parameter: Tensor) -> None:
        super().__init__(node, parameter, (1,), None)

    def read_output_gradients(self, gradient: Tensor, item_indices: ItemIndices) -> Tensor:
        output_gradients: Tensor = gradient[item_indices, None] * get_saved(self.node, "self").detach()[item_indices]
        return output_gradients


def find_usages(
    roots: Iterable[Node], indices_by_id: Mapping[int, int], graph_cache: dict[Any, Any]
) -> dict[int, list[ParameterUsage]]:
    """Returns each parameter's usages in forward order. `graph_cache` keeps results that need a backward pass."""
    usages: dict[int, list[ParameterUsage]] = defaultdict(list)
    visited, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) is None or node in visited:
            continue
        visited.add(node)
        for input_index, (source, _) in enumerate(node.next_functions):
            source, views = skip_operations(source, VIEWS)
            if get_operation(source) != "AccumulateGrad":
                stack.append(source)
            elif (index := indices_by_id.get(id(source.variable))) is not None:
                usage = _match_usage(node, input_index, source.variable, views, graph_cache)
                usages[index].append(usage or ParameterUsage(node))
    return {index: sorted(usages[index], key=lambda usage: get_sequence_number(usage.node)) for index in usages}


def _match_usage(
    node: Node, index: int, parameter: Tensor, views: list[Node], graph_cache: dict[Any, Any]
) -> ParameterUsage | None:
    operation, shape = get_operation(node), get_input_shape(node, index)
    is_reshape = all(get_operation(view) in RESHAPES for view in views)
    if operation == "Addmm" and (get_saved(node, "alpha"), get_saved(node, "beta")) != (1, 1):
        return None
    if operation in ("Mm", "Bmm") or (operation == "Addmm" and index > 0):
        is_left = index == len(node.next_functions) - 2
        operand_name = "mat2" if is_left else "mat1" if operation == "Addmm" else "self"
        location = _locate_operand(node, index, parameter, views, graph_cache)
        return location and MatrixProduct(node, operand_name, is_left, *location)
    if not is_reshape:
        return None
    if operation == "Convolution" and index == 1:
        return Convolution(node) if shape[0] == len(parameter) else None
    if operation == "Embedding":
        return (
            EmbeddingLookup(node, parameter)
            if shape == parameter.shape and not get_saved(node, "scale_grad_by_freq")
            else None
        )
    if operation == "Mv" and index == 1:
        return MatrixVectorProduct(node, parameter)
    return _match_broadcast(node, index, parameter, shape)


def _match_broadcast(node: Node, index: int, parameter: Tensor, shape: tuple[int, ...]) -> ParameterUsage | None:
    operation, get_factor, linear_node = get_operation(node), None, None
    if operation == "Convolution" and index == 2:
        shape, linear_node = shape + (1,) * (len(get_output_shape(node)) - 2), node
    elif operation == "Addmm":
        linear_node = node
    elif operation == "Add" and len(node.next_functions) == 2 and get_saved(node, "alpha") == 1:
        linear_node = skip_operations(get_child(node, 1 - index), RESHAPES)[0]
        linear_node = linear_node if get_operation(linear_node) in ("Mm", "Bmm") and len(shape) == 1 else None
    elif operation == "Mul" and len(node.next_functions) == 2:
        get_factor = lambda: get_saved(node, "self") if index else get_saved(node, "other")  # noqa: E731
    elif operation in _NORMALIZATIONS and index > 0:
        get_factor = (lambda: _NORMALIZATIONS[operation](node)) if index == 1 else None
        shape += () if operation == "NativeLayerNorm" else (1,) * (get_saved(node, "input").ndim - 2)
    else:
        return None
    usage = Broadcast(node, parameter, shape, get_factor)
    usage.linear_node = linear_node
    return usage


def _recompute_batch_norm(node: Node) -> Tensor:
    mean, variance = (
        (None, None)
        if get_saved(node, "training")
        else (get_saved(node, "running_mean"), get_saved(node, "running_var"))
    )
    epsilon = get_saved(node, "eps") if get_operation(node) == "NativeBatchNorm" else get_saved(node, "epsilon")
    return functional.batch_norm(
        get_saved(node, "input"), mean, variance, training=get_saved(node, "training"), eps=epsilon
    )


def _recompute_group_norm(node: Node) -> Tensor:
    inputs: Tensor = get_saved(node, "input")
    grouped = inputs.reshape(len(inputs), get_saved(node, "group"), -1)
    mean, inverse_std = get_saved(node, "result1"), get_saved(node, "result2")
    normalized: Tensor = (grouped - mean[..., None]) * inverse_std[..., None]
    return normalized.view(inputs.shape)


# For each normalization, a function that recomputes the tensor that its scale multiplies.
_NORMALIZATIONS: dict[str, Callable[[Node], Tensor]] = {
    "NativeLayerNorm": lambda node: (
        (get_saved(node, "input") - get_saved(node, "result1")) * get_saved(node, "result2")
    ),
    "NativeGroupNorm": _recompute_group_norm,
    "NativeBatchNorm": _recompute_batch_norm,
    "CudnnBatchNorm": _recompute_batch_norm,
}


def _locate_operand(
    node: Node, index: int, parameter: Tensor, views: list[Node], graph_cache: dict[Any, Any]
) -> tuple[bool, tuple[int, int]] | None:
    """If an operand is a range of the parameter's rows, returns whether it is transposed and the numbers of rows
    before and after the range."""
    operations, shape = tuple(map(get_operation, views)), get_input_shape(node, index)
    if operations in ((), ("T",)) and parameter.ndim == 2:
        return bool(operations), (0, 0)
    if parameter.ndim == 0 or (len(shape) == 3 and shape[0] > 1 and "Expand" not in operations):
        return None
    offsets = [(view.next_functions[0][1], get_optional_saved(view, "start")) for view in views]
    key = (
        tuple(parameter.shape),
        shape[-2:],
        operations,
        node.next_functions[index][1],
        *offsets,
        *map(_get_view_arguments, views),
    )
    if key not in graph_cache:
        # Backpropagating distinct values through the views shows which element of the parameter each one is.
        pattern = (torch.arange(shape[-2] * shape[-1], device=parameter.device) % 9973 + 1).view(shape[-2:])
        cotangent = parameter.new_zeros(shape)
        cotangent.view(-1, *shape[-2:])[0] = pattern
        gradient = torch.autograd.grad(
            GradientEdge(*node.next_functions[index]), parameter, cotangent, retain_graph=True
        )[0]
        gradient = gradient.reshape(len(parameter), -1)
        first, last = gradient.any(1).nonzero()[[0, -1], 0].tolist()
        matches = [
            torch.equal(gradient[first : last + 1], candidate.to(gradient)) for candidate in (pattern, pattern.T)
        ]
        graph_cache[key] = (not matches[0], (first, len(parameter) - 1 - last)) if any(matches) else None
    location: tuple[bool, tuple[int, int]] | None = graph_cache[key]
    return location


def _get_view_arguments(view: Node) -> tuple[Any, ...]:
    return tuple(get_optional_saved(view, name) for name in ("dims", "dim0", "dim1", "index"))
