"""Classifies the external inputs of a trace: tensors whose autograd graph was built outside the recorded calls."""

import math
from collections.abc import Collection

from torch import nn

from natgrad.torch._compat import get_output_shape
from natgrad.torch._tracing.graph import Node, get_input_shape, get_operation, walk_graph
from natgrad.torch._tracing.trace import Trace

# A penalty may combine parameters with constants by these operations.
_ELEMENTWISE_OPERATIONS = {"Add", "Sub", "Rsub", "Mul", "Div", "Pow", "Dot", "MseLoss", "Maximum", "Minimum", "Where"}
# These read indices or labels, which are data but are not edges of the graph.
_INDEXING_OPERATIONS = {"Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather", "NllLoss", "NllLoss2D"}


def has_unrecorded_forward_pass(trace: Trace, parameter_ids: Collection[int]) -> bool:
    """Whether the loss depends on a computation on data that a replay cannot repeat, such as `model.encode(x)`."""
    for root in {tensor.grad_fn for node in trace.nodes for tensor in node.external_inputs}:
        nodes = list(walk_graph(root))
        leaf_ids = {id(node.variable) for node in nodes if get_operation(node) == "AccumulateGrad"}
        if (root in trace.added_scalars or not leaf_ids.isdisjoint(parameter_ids)) and any(map(_reads_data, nodes)):
            return True
    return False


def _reads_data(node: Node) -> bool:
    """The graph does not distinguish data from constants. An elementwise operand that does not broadcast the
    parameters, such as a prior mean, counts as a constant."""
    operation = get_operation(node)
    if operation == "AccumulateGrad":
        return not isinstance(node.variable, nn.Parameter)
    indices = [index for index, (child, _) in enumerate(node.next_functions) if child is not None]
    if len(indices) == len(node.next_functions):
        return operation in _INDEXING_OPERATIONS
    input_size = max(math.prod(get_input_shape(node, index)) for index in indices)
    return operation not in _ELEMENTWISE_OPERATIONS or math.prod(get_output_shape(node)) > input_size
