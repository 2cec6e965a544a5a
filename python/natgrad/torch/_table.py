"""The table that `summary()` returns."""

from collections.abc import Sequence

from torch import Tensor, nn


def list_parameter_names(model: nn.Module, parameters: Sequence[Tensor]) -> list[str]:
    names_by_id = {id(parameter): name for name, parameter in model.named_parameters()}
    return [names_by_id.get(id(parameter), f"parameter {index}") for index, parameter in enumerate(parameters)]


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
