"""Reads and differentiates PyTorch's autograd graph. A node's children are the nodes of its operation's inputs."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from natgrad.torch._compat import get_output_shape

Node = Any

# These operations keep every element in order, and change at most the shape or the dtype.
RESHAPES = {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Clone", "ToCopy"}
VIEWS = RESHAPES | {
    *("T", "Transpose", "Permute", "Expand", "Slice", "Select"),
    *("Split", "UnsafeSplit", "SplitWithSizes", "Unbind"),
}


@functools.cache
def _get_operation_of_type(node_type: type) -> str:
    return node_type.__name__.partition("Backward")[0]


def get_operation(node: Node) -> str:
    """Returns a name such as "Addmm", or "NoneType" for an input that does not require a gradient."""
    return _get_operation_of_type(type(node))  # type: ignore[arg-type]


def get_child(node: Node, index: int = 0) -> Node:
    return node.next_functions[index][0]


def list_children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def get_input_shape(node: Node, index: int) -> tuple[int, ...]:
    return get_output_shape(*node.next_functions[index])


def skip_operations(node: Node, operations: set[str]) -> tuple[Node, list[Node]]:
    """Follows first inputs to a node whose operation is not in `operations`. Returns it and the skipped nodes."""
    skipped = []
    while get_operation(node) in operations:
        skipped.append(node)
        node = get_child(node)
    return node, skipped


def walk_graph(root: Node) -> Iterator[Node]:
    visited, stack = {None}, [root]
    while stack:
        if (node := stack.pop()) not in visited:
            visited.add(node)
            stack += [child for child, _ in node.next_functions]
            yield node


def compute_gradients(
    outputs: Sequence[Tensor], vectors: Sequence[Tensor], inputs: Mapping[Any, Any], create_graph: bool = False
) -> dict[Any, Tensor]:
    """Returns dense vector-Jacobian products for those `inputs` that `outputs` depend on. It retains the graph."""
    if not outputs or not inputs:
        return {}
    with torch.enable_grad():
        gradients = torch.autograd.grad(outputs, list(inputs.values()), vectors, True, create_graph, allow_unused=True)
        return {
            key: gradient.to_dense() for key, gradient in zip(inputs, gradients, strict=True) if gradient is not None
        }
