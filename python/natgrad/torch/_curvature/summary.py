"""Formats a table of each parameter's Fisher approximation and memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from natgrad.torch._layers.layout import ParameterBlock
from natgrad.torch._table import format_table, list_parameter_names

if TYPE_CHECKING:
    from natgrad.torch._curvature.stepper import CoreOptimizer


def format_summary(core: "CoreOptimizer", model: nn.Module, parameters: Sequence[Tensor]) -> str:
    setup, layout, tilings = core.setup, core.layout, core.tilings
    names = list_parameter_names(model, parameters)
    state_bytes = sum(matrix.nbytes for matrix in core.native.state()[1] if matrix is not None)
    descriptions = dict.fromkeys(range(len(names)), "no gradient yet")
    megabytes = dict.fromkeys(range(len(names)), 0.0)
    element_count = sum(row_count * column_count for row_count, column_count in layout.shapes)
    for block_index, (block, (row_count, column_count)) in enumerate(zip(layout.blocks, layout.shapes, strict=True)):
        if tilings is None:
            descriptions[block.weight] = f"{setup.structure} ({block.form})"
            megabytes[block.weight] += state_bytes * row_count * column_count / element_count / 1e6
        else:
            tile_counts, factor_element_count = tilings[block_index]
            descriptions[block.weight] = _describe_factors(block, (row_count, column_count), tile_counts)
            state_element_count = row_count * column_count + 2 * factor_element_count
            megabytes[block.weight] += state_element_count * layout.dtype.itemsize / 1e6
        if block.bias is not None:
            descriptions[block.bias] = f"with {names[block.weight]}"
    table = [("parameter", "shape", "Fisher", "MB")] + [
        (
            name,
            "x".join(map(str, parameter.shape)),
            descriptions[index] if parameter.requires_grad else "frozen",
            f"{megabytes[index]:.3f}",
        )
        for index, (name, parameter) in enumerate(zip(names, parameters, strict=True))
    ]
    ratio = state_bytes / sum(parameters[index].nbytes for index in layout.parameter_indices)
    total = (
        f"{setup.structure}, {setup.kind} Fisher: {state_bytes / 1e6:.3f} MB, {ratio:.2f} times the trained parameters"
    )
    return f"{format_table(table)}\n{total}"


def _describe_factors(block: ParameterBlock, shape: tuple[int, int], tile_counts: Sequence[int]) -> str:
    if block.form == "vector":
        return "full (fallback)" if tile_counts[1] else "diagonal (fallback)"
    factors = (
        f"{size} {'diagonal' if not count else 'full' if count == 1 else f'in {count} blocks'}"
        for size, count in zip(shape, tile_counts, strict=True)
    )
    source = "from gradients, fallback" if block.form == "gradient" else block.form
    group_text = f", {block.group_count} groups" if block.group_count > 1 else ""
    return f"Kronecker {' x '.join(factors)} ({source}{group_text})"
