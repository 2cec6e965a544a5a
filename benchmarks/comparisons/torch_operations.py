"""Tensor operations and host reads in a step of natgrad.torch's device path, counted on a CPU.

On a GPU each operation costs a dispatch, and each host read a synchronization. Views count as operations.
"""

from collections.abc import Sequence
from statistics import mean, median_low
from typing import Any
from unittest import mock

import harness
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from workloads.large_models import Gpt

from natgrad.torch import NaturalGradient

LAYER_COUNTS = (12, 24)
COUNTED_STEPS = harness.select_budget(range(64, 128), range(1, 3))


class OperationCounter(TorchDispatchMode):  # type: ignore[no-untyped-call]
    operation_count = 0
    host_read_count = 0

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        self.operation_count += 1
        self.host_read_count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


def count_operations(layer_count: int) -> list[OperationCounter]:
    """One counter for each of COUNTED_STEPS."""
    torch.manual_seed(0)
    model = Gpt(layer_count, width=32, head_width=16)
    optimizer, counters = NaturalGradient(model), []
    for step in range(COUNTED_STEPS.stop):
        tokens = (torch.randint(256, (4, 1)) + torch.arange(17)) % 256
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten()))
        if step in COUNTED_STEPS:
            counters.append(OperationCounter())  # type: ignore[no-untyped-call]
            with counters[-1]:
                optimizer.step()
        else:
            optimizer.step()
    return counters


def main() -> None:
    harness.create_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    harness.print_header("layers", "operations per step: mean", "max", "host reads per step: median", "mean")
    for layer_count in LAYER_COUNTS:
        with mock.patch("natgrad.torch._whitening.stepper.has_native_kernels", return_value=False):
            counters = count_operations(layer_count)
        operations = [counter.operation_count for counter in counters]
        host_reads = [counter.host_read_count for counter in counters]
        cells = f"{mean(operations):.0f}", max(operations), median_low(host_reads), f"{mean(host_reads):.2f}"
        harness.print_row([layer_count, *cells])


if __name__ == "__main__":
    main()
