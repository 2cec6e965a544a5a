"""Finds the likelihood terms in a loss's autograd graph.

The search descends through linear operations until it matches a known pattern. The loss's derivative at that node is
the term's weight, so it includes every reduction, mask, class weight and scale, however they were written.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import handle_torch_function, has_torch_function_unary

from natgrad.torch._compat import DDP_OUTPUT_OPERATION, get_optional_saved, get_saved
from natgrad.torch._losses.families import Bernoulli, Categorical, HeteroscedasticGaussian, Poisson, SquaredError, Term
from natgrad.torch._precision import upcast_to_float32
from natgrad.torch._tracing.graph import RESHAPES, VIEWS, Node, get_child, get_operation, list_children, skip_operations
from natgrad.torch._tracing.trace import Trace

_PENALTY_KEY = "natgrad.penalty"
_MEAN_REDUCTION = 1
_LINEAR_OPERATIONS = VIEWS | {
    *("Add", "Sub", "Rsub", "Neg", "Sum", "Nansum", "Mean", "Stack", "Cat", "Copy", "CopySlices"),
    DDP_OUTPUT_OPERATION,
    *("Index", "IndexSelect", "Gather", "MaskedSelect", "MaskedFill", "Where", "Diagonal", "NllLoss", "NllLoss2D"),
}

# Builds a term from the loss's derivative with respect to the matched node's output.
TermBuilder = Callable[[Tensor], Term]


class UnknownLossError(ValueError):
    """A term of the loss is not a likelihood that natgrad recognizes."""


def penalty(term: Tensor) -> Tensor:
    """Marks a loss term that is not a likelihood, such as a regularizer. It adds its gradient but no curvature."""
    if has_torch_function_unary(term):
        marked: Tensor = handle_torch_function(penalty, (term,), term)
        return marked
    marked = term.clone()
    if marked.grad_fn is not None:
        marked.grad_fn.metadata[_PENALTY_KEY] = True  # type: ignore[index]
    return marked


def find_terms(loss: Tensor, trace: Trace) -> list[Term]:
    builders: dict[Node, TermBuilder] = {}
    visited = set(trace.added_scalars)
    stack: list[Node] = [loss.grad_fn] if loss.grad_fn else []
    while stack:
        if (node := stack.pop()) in visited:
            continue
        visited.add(node)
        if _PENALTY_KEY in node.metadata or _is_parameter_penalty(node):
            continue
        if builder := _match_term(node):
            builders[node] = builder
        elif _is_linear(node):
            stack += list_children(node)
        elif not trace.allow_unknown_terms:
            raise _create_unknown_loss_error(f"the loss has an unknown term that ends in {get_operation(node)}")
    if not builders:
        raise _create_unknown_loss_error("the loss has no likelihood of the model's outputs")
    derivatives = torch.autograd.grad(loss, [GradientEdge(node, 0) for node in builders], retain_graph=True)
    with torch.enable_grad():
        return [
            build(upcast_to_float32(derivative))
            for build, derivative in zip(builders.values(), derivatives, strict=True)
        ]


def _create_unknown_loss_error(cause: str) -> UnknownLossError:
    return UnknownLossError(
        f"{cause}. The loss needs at least one of cross_entropy, nll_loss of a log-softmax, binary_cross_entropy, "
        "mse_loss, poisson_nll_loss and gaussian_nll_loss, in a weighted sum. Any further term adds its "
        "gradient without curvature, if you wrap it in natgrad.torch.penalty(...) or pass unknown_terms='penalty'"
    )


def _is_parameter_penalty(node: Node) -> bool:
    """Whether the node is a parameter, or a power, absolute value or norm of one."""
    is_magnitude = get_operation(node) in ("AccumulateGrad", "Pow", "Abs", "Norm", "LinalgVectorNorm")
    return is_magnitude and all(
        get_operation(skip_operations(child, VIEWS)[0]) == "AccumulateGrad" for child in list_children(node)
    )


def _is_linear(node: Node) -> bool:
    if get_operation(node) == "Div":
        return len(node.next_functions) == 1 or get_child(node, 1) is None
    return get_operation(node) in _LINEAR_OPERATIONS or (
        get_operation(node) in ("Mul", "Dot", "Mv") and len(list_children(node)) == 1
    )


def _match_term(node: Node) -> TermBuilder | None:
    edges = node.next_functions
    match get_operation(node), *(get_operation(child) for child, _ in edges):
        case "LogSoftmax", _:
            return lambda derivative: _build_categorical(
                get_saved(node, "result"), [get_saved(node, "dim")], derivative
            )
        case "Sub", _, "Logsumexp" if get_child(node, 1).next_functions[0] == edges[0] and get_saved(
            get_child(node, 1), "keepdim"
        ):
            total = get_child(node, 1)
            return lambda derivative: _build_categorical(
                get_saved(total, "self") - get_saved(total, "result"), get_saved(total, "dim"), derivative
            )
        case "Log", _:
            return _match_log_probability(node)
        case "MseLoss", *_:
            return lambda derivative: _build_squared_error(
                get_saved(node, "self") - get_saved(node, "target"), _apply_reduction(node, derivative), node
            )
        case "Pow", _ if get_optional_saved(node, "exponent") == 2:
            is_norm = get_operation(get_child(node)) == "LinalgVectorNorm" and get_saved(get_child(node), "ord") == 2
            return lambda derivative: _build_squared_error(
                get_saved(get_child(node) if is_norm and derivative.numel() == 1 else node, "self"),
                derivative,
                get_child(node),
            )
        case "Mul" | "Dot", _, _ if edges[0] == edges[1]:
            return lambda derivative: _build_squared_error(get_saved(node, "self"), derivative, get_child(node))
        case "BinaryCrossEntropyWithLogits" | "BinaryCrossEntropy", *_:
            return lambda derivative: _build_bernoulli(node, derivative)
        case "LogSigmoid", _:
            return lambda derivative: Bernoulli(upcast_to_float32(get_saved(node, "self")), derivative.abs(), 1.0)
        case "Sub", "Exp", "Mul" if get_child(node).next_functions[0] in get_child(node, 1).next_functions:
            return lambda derivative: _build_poisson(
                get_saved(get_child(node), "result"), get_child(node, 1), derivative
            )
        case "Sub", _, "Mul" if logarithm := _find_logarithm(edges[0], get_child(node, 1)):
            return lambda derivative: _build_poisson(get_saved(logarithm, "self"), get_child(node, 1), derivative)
        case "Add", "Log", "Div" if get_child(node).next_functions[0] == get_child(node, 1).next_functions[-1]:
            return lambda derivative: _build_heteroscedastic(get_child(node), get_child(node, 1), derivative)
    return None


def _compute_clamped_log(positive: Tensor) -> Tensor:
    return upcast_to_float32(positive).clamp_min(1e-30).log()


def _apply_reduction(node: Node, derivative: Tensor) -> Tensor:
    return (
        derivative / get_saved(node, "self").numel() if get_saved(node, "reduction") == _MEAN_REDUCTION else derivative
    )


def _match_log_probability(node: Node) -> TermBuilder | None:
    """Matches the logarithm of a softmax or sigmoid, which may be clamped or shifted away from 0."""
    source = skip_operations(get_child(node), {"Clamp", "ClampMin"})[0]
    source = get_child(source) if get_operation(source) == "Add" and len(list_children(source)) == 1 else source
    if get_operation(source) == "Softmax":
        return lambda derivative: _build_categorical(
            _compute_clamped_log(get_saved(source, "result")), [get_saved(source, "dim")], derivative
        )
    is_complement = get_operation(source) == "Rsub"
    source = skip_operations(get_child(source) if is_complement else source, RESHAPES)[0]
    if get_operation(source) != "Sigmoid":
        return None

    def build(derivative: Tensor) -> Term:
        probabilities = get_saved(source, "result").reshape(derivative.shape)
        return Bernoulli(
            _compute_clamped_log(probabilities) - _compute_clamped_log(1 - probabilities),
            derivative.abs(),
            float(not is_complement),
        )

    return build


def _build_categorical(log_probabilities: Tensor, saved_dimensions: Iterable[int], derivative: Tensor) -> Term:
    # A negative dimension may be saved as an unsigned number.
    dimensions = [dimension - 2**64 if dimension >= 2**63 else dimension for dimension in saved_dimensions]
    return Categorical(upcast_to_float32(log_probabilities), derivative.sum(dimensions, keepdim=True).abs(), derivative)


def _build_squared_error(residuals: Tensor, derivative: Tensor, subtraction: Node) -> Term:
    term = SquaredError(upcast_to_float32(residuals), (2 * derivative.abs()).expand_as(residuals))
    if get_operation(subtraction) in ("MseLoss", "Sub"):
        term.source_node = skip_operations(list_children(subtraction)[0], RESHAPES)[0]
    return term


def _build_bernoulli(node: Node, derivative: Tensor) -> Term:
    outputs, targets, weights = (
        upcast_to_float32(get_saved(node, "self")),
        get_saved(node, "target").detach(),
        _apply_reduction(node, derivative).abs(),
    )
    if get_saved(node, "weight") is not None:
        weights = weights * get_saved(node, "weight")
    if (positive := get_optional_saved(node, "pos_weight")) is not None:
        total = 1 + (positive - 1) * targets
        weights, targets = weights * total, positive * targets / total.clamp_min(1e-30)
    logits = (
        outputs
        if get_operation(node).endswith("Logits")
        else _compute_clamped_log(outputs) - _compute_clamped_log(1 - outputs)
    )
    term = Bernoulli(logits, weights.expand_as(outputs), targets)
    term.source_node = skip_operations(get_child(node), RESHAPES | {"Sigmoid"})[0]
    return term


def _find_logarithm(edge: tuple[Node, int], product: Node) -> Node:
    """Returns the Log node if `product` is target·log(x + eps) and `edge` is x, and otherwise None."""
    logarithm = list_children(product)[0]
    if len(list_children(product)) == 1 and get_operation(logarithm) == "Log":
        shifted = get_child(logarithm).next_functions if get_operation(get_child(logarithm)) == "Add" else ()
        if edge in (*logarithm.next_functions, *shifted):
            return logarithm
    return None


def _build_poisson(rates: Tensor, product: Node, derivative: Tensor) -> Term:
    counts = get_saved(product, "self") if get_child(product) is None else get_saved(product, "other")
    return Poisson(_compute_clamped_log(rates).expand_as(derivative), derivative.abs(), counts)


def _build_heteroscedastic(logarithm: Node, quotient: Node, derivative: Tensor) -> Term:
    square: Any = get_child(quotient)
    if square is not None and (get_operation(square) != "Pow" or get_saved(square, "exponent") != 2):
        raise _create_unknown_loss_error(f"the loss divides a {get_operation(square)} by a learned variance")
    residuals = get_saved(quotient, "self").sqrt() if square is None else get_saved(square, "self")
    values = torch.broadcast_tensors(upcast_to_float32(residuals), _compute_clamped_log(get_saved(logarithm, "self")))  # type: ignore[no-untyped-call]
    return HeteroscedasticGaussian(torch.stack(values, -1), 2 * derivative.abs()[..., None])
