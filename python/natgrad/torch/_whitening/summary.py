"""Describes each parameter's factors and step size."""

from collections.abc import Sequence

from torch import Tensor, nn

from natgrad.torch._table import format_table, list_parameter_names
from natgrad.torch._whitening.stepper import WhiteningStepper


def summarize(stepper: WhiteningStepper, model: nn.Module, parameters: Sequence[Tensor]) -> str:
    blocks = {block.parameter_index: block for block in stepper.blocks}
    states = stepper.get_block_states()
    byte_counts = {index: sum(tensor.nbytes for tensor in state.values()) for index, state in states.items()}
    rows = [["parameter", "shape", "factors", "step", "MB"]]
    for index, name in enumerate(list_parameter_names(model, parameters)):
        cells = ["frozen", ""]
        if block := blocks.get(index):
            factors = " x ".join(_describe_factor(*tiling) for tiling in block.tilings if tiling[0] > 1)
            cells = [factors or "scalar", f"{stepper.controller.compute_step_size(block.index):.1e}"]
        shape = "x".join(map(str, parameters[index].shape))
        rows.append([name, shape, *cells, f"{byte_counts.get(index, 0) / 1e6:.3f}"])
    byte_count = sum(byte_counts.values())
    ratio = byte_count / sum(parameters[index].numel() * parameters[index].element_size() for index in blocks)
    return f"{format_table(rows)}\nwhitening: {byte_count / 1e6:.3f} MB, {ratio:.2f} times the trained parameters"


def _describe_factor(dim: int, tile_dim: int) -> str:
    return f"{dim} " + (
        "diagonal" if tile_dim == 1 else "full" if tile_dim == dim else f"in {-(-dim // tile_dim)} tiles"
    )
