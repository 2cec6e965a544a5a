"""Traverses the nested containers (pytrees) that models take and return."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution


def iterate_tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list):
        for child in tree:
            yield from iterate_tensors(child)
    elif isinstance(tree, Mapping):
        yield from iterate_tensors(list(tree.values()))
    elif isinstance(tree, Distribution):
        yield from iterate_tensors(vars(tree))
    elif dataclasses.is_dataclass(tree):
        yield from iterate_tensors([getattr(tree, field.name, None) for field in dataclasses.fields(tree)])


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Copies tuples, lists and dictionaries, and applies `function` to every other value."""
    tree_type = type(tree)
    if tree_type is tuple or tree_type is list:
        return tree_type([map_leaves(function, child) for child in tree])
    if tree_type is dict:
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return tree_type(*map_leaves(function, list(tree)))
    return function(tree)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)
