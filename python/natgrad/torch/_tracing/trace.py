"""Records how a loss was computed, so that it can be replayed after its autograd graph has been freed.

A call of the model is one node of the trace. Its outputs become `TracedTensor`s, as do all tensors computed from
them, with one node for each operation. `backward` then passes the trace to the registered listeners.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from natgrad.torch._compat import disable_subclass_overrides, get_active_ddp_module, is_inside_custom_function
from natgrad.torch._hooks import TransientHook
from natgrad.torch._tracing.pytree import iterate_tensors, map_leaves
from natgrad.torch._tracing.randomness import GeneratorStates, get_global_states, has_advanced

_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_SUBTRACTIONS = {"sub", "sub_", "subtract", "__sub__", "__rsub__", "__isub__"}
_SUMS = _SUBTRACTIONS | {"add", "add_", "__add__", "__radd__", "__iadd__"}
_MULTIPLICATIONS = {"mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"}
# These methods would expose the subclass, so they are called on a plain tensor.
_PLAIN_TENSOR_METHODS = {"__format__", "__repr__", "__reduce_ex__", "__deepcopy__"}
_ELEMENTWISE_LOSSES = {functional.mse_loss, functional.poisson_nll_loss, functional.gaussian_nll_loss}

_node_numbers = itertools.count()


class _ThreadState(threading.local):
    is_recording = True


_thread_state = _ThreadState()


@contextlib.contextmanager
def pause_recording() -> Iterator[None]:
    """Affects only this thread."""
    was_recording, _thread_state.is_recording = _thread_state.is_recording, False
    try:
        yield
    finally:
        _thread_state.is_recording = was_recording


@dataclass(frozen=True, slots=True)
class NodeOutput:
    """Identifies one output tensor of a node."""

    node: "TraceNode"
    index: int


@dataclass
class Arguments:
    """A node's `(args, kwargs)`, with a `NodeOutput` in place of each traced tensor. It can be weakly referenced."""

    tree: Any


class TraceNode:
    """One recorded function call."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.number = function, next(_node_numbers)
        self.traced_inputs: list[NodeOutput] = []
        # Tensors whose autograd graph was built outside the trace. A replay reuses that graph.
        self.external_inputs: list[Tensor] = []
        self.outputs: list[weakref.ref[Tensor]] = []
        self.shape_error: str | None = None
        # The global generators' states before the call. None if the call drew no random numbers.
        self.generator_states: GeneratorStates | None = None
        # `Trace.release` drops this reference, after which only the trace keeps the arguments alive.
        self.owned_arguments: Arguments | None = Arguments(map_leaves(self._record_argument, (args, kwargs)))
        self.arguments = weakref.ref(self.owned_arguments)

    def _record_argument(self, value: Any) -> Any:
        if type(value) is TracedTensor and value.requires_grad:
            self.traced_inputs.append(value.origin)
            return value.origin
        if isinstance(value, Tensor) and value.grad_fn is not None:
            self.external_inputs.append(value)
        return value

    def record_result(self, result: Any, initial_states: GeneratorStates) -> None:
        """`initial_states` are those of the global generators before the call."""
        self.generator_states = initial_states if has_advanced(initial_states) else None
        for index, tensor in enumerate(iterate_tensors(result)):
            if tensor.grad_fn is not None and type(tensor) in (Tensor, TracedTensor):
                self.trace_output(tensor, index)

    def trace_output(self, tensor: Any, index: int) -> None:
        tensor.__class__, tensor.origin = TracedTensor, NodeOutput(self, index)
        self.outputs.append(weakref.ref(tensor))

    @property
    def adds_scalars(self) -> bool:
        return _get_name(self.function) in _SUMS and all(tensor.numel() == 1 for tensor in self.external_inputs)


class ModuleCall(TraceNode):
    """One recorded call of a module."""

    function: nn.Module

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(module, args, kwargs)
        first_input = next(iterate_tensors((args, kwargs)), None)
        self.row_count = len(first_input) if first_input is not None and first_input.ndim else 1
        self.generator_states = get_global_states(itertools.islice(module.parameters(), 1))
        self.is_training = module.training
        wrapper = get_active_ddp_module()
        # The active wrapper may belong to another thread's model.
        self.ddp_module = wrapper if wrapper is not None and module in wrapper.modules() else None


def _get_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "")


def clone_constant(value: Any) -> Any:
    """Protects a tensor that is not a parameter and has no gradient from in-place operations."""
    is_constant = isinstance(value, Tensor) and not value.requires_grad and not isinstance(value, nn.Parameter)
    return value.clone() if is_constant else value


def is_in_place(function: Callable[..., Any]) -> bool:
    name = _get_name(function)
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def find_shape_error(a: Any, b: Any) -> str | None:
    """Returns a message if `a` and `b` are a column and a vector, which broadcast to a square matrix."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim != b.ndim:
        vector_shape, column_shape = sorted((a.shape, b.shape), key=len)
        if column_shape == (*vector_shape, 1) and vector_shape.numel() > 1:
            return (
                f"the loss compares tensors of shapes {tuple(a.shape)} and {tuple(b.shape)}, which would broadcast "
                "every output against every target: use the same shape for both, as with targets.view_as(outputs)"
            )
    return None


class Trace:
    """The nodes that a loss depends on, in execution order."""

    def __init__(self, loss: NodeOutput) -> None:
        nodes, stack = set(), [loss.node]
        while stack:
            if (node := stack.pop()) not in nodes:
                nodes.add(node)
                stack += (output.node for output in node.traced_inputs)
        self.loss, self.nodes = loss, sorted(nodes, key=lambda node: node.number)
        self.arguments = {node: node.arguments() for node in self.nodes}
        self.calls = [node for node in self.nodes if isinstance(node, ModuleCall)]
        # The autograd nodes of external scalars that were added to the loss, such as a weight penalty.
        self.added_scalars = {
            tensor.grad_fn for node in self.nodes if node.adds_scalars for tensor in node.external_inputs
        }
        # Whether a term that is not a known likelihood counts as a penalty.
        self.allow_unknown_terms = False
        # Whether a replay has succeeded, which shows how the later ones must run.
        self.was_replayed = False

    def check_shapes(self) -> None:
        for node in self.nodes:
            if node.shape_error:
                raise ValueError(node.shape_error)

    def list_scalar_factors(self) -> list[Tensor | float]:
        """Returns the constant scalars that traced tensors were multiplied by, such as a loss scale, latest first."""
        return [
            value
            for node in reversed(self.nodes)
            if _get_name(node.function) in _MULTIPLICATIONS and (arguments := self.arguments[node]) is not None
            for value in arguments.tree[0]
            if isinstance(value, int | float)
            or (isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad)
        ]

    def release(self) -> None:
        """Makes the traced tensors plain again, so that a loss that the user keeps does not keep its batch alive."""
        consumed = {self.loss, *(output for node in self.nodes for output in node.traced_inputs)}
        for node in self.nodes:
            node.owned_arguments = None
            for tensor in (reference() for reference in node.outputs):
                if type(tensor) is TracedTensor and tensor.origin in consumed:
                    del tensor.origin
                    tensor.__class__ = Tensor  # type: ignore[assignment]


class Listener(Protocol):
    def record_backward(self, trace: Trace, loss: Tensor) -> contextlib.AbstractContextManager[None]: ...


# A listener receives every trace, because another optimizer's hook may have recorded a call that uses its parameters.
_listeners: dict[int, Listener] = {}


def add_listener(listener: Listener) -> None:
    _listeners[id(listener)] = listener


def remove_listener(listener: Listener) -> None:
    _listeners.pop(id(listener), None)


class TracedTensor(Tensor):
    """A tensor that depends on a model's outputs. It becomes a plain tensor again after `backward`."""

    origin: NodeOutput

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with disable_subclass_overrides():
            if _get_name(func) in _PLAIN_TENSOR_METHODS:
                return func(args[0].as_subclass(Tensor), *args[1:], **kwargs)
            if not _thread_state.is_recording:
                return func(*args, **kwargs)
            if func is Tensor.backward or func is torch.autograd.backward:
                return _run_backward(args[0], **kwargs)
            return _record_call(func, args, kwargs)


def _record_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _get_name(function)
    if not torch.is_grad_enabled():
        result = function(*args, **kwargs)
        # A custom Function that returns its input unchanged must not end the trace.
        if name in ("clone", "view_as") and type(args[0]) is TracedTensor and is_inside_custom_function():
            args[0].origin.node.trace_output(result, args[0].origin.index)
        return result
    initial_states = get_global_states(itertools.islice(iterate_tensors(args), 1))
    if is_in_place(function) and args:
        node = TraceNode(function, (clone_constant(args[0]), *args[1:]), kwargs)
        result = function(*args, **kwargs)
        node.record_result(args[0], initial_states)
        return result
    result = function(*args, **kwargs)
    if any(type(tensor) is Tensor and tensor.grad_fn is not None for tensor in iterate_tensors(result)):
        node = TraceNode(function, args, kwargs)
        is_residual = name in _SUBTRACTIONS and len(node.traced_inputs) == 1
        if len(args) > 1 and (function in _ELEMENTWISE_LOSSES or is_residual):
            node.shape_error = find_shape_error(*args[:2])
        node.record_result(result, initial_states)
    return result


def _run_backward(losses: Any, gradient: Any = None, grad_tensors: Any = None, **options: Any) -> None:
    losses, weights = list(iterate_tensors(losses)), gradient if grad_tensors is None else grad_tensors
    loss: Any = losses[0]
    if len(losses) > 1 or weights is not None:
        weights = weights if isinstance(weights, tuple | list) else [weights] * len(losses)
        loss = _record_call(_compute_weighted_sum, (losses, weights), {})
    if type(loss) is not TracedTensor or not loss.requires_grad or loss.numel() != 1:
        return torch.autograd.backward(loss, **options)
    trace = Trace(loss.origin)
    may_be_reused = options.get("retain_graph") or options.get("create_graph")
    if any(node.external_inputs and not node.adds_scalars for node in trace.nodes):
        options["retain_graph"] = True
    with contextlib.ExitStack() as stack:
        # The copy is atomic, whereas another thread may add a listener during an iteration.
        for listener in _listeners.copy().values():
            stack.enter_context(listener.record_backward(trace, loss))
        torch.autograd.backward(loss, **options)
    if not may_be_reused:
        trace.release()


def _compute_weighted_sum(losses: list[Tensor], weights: list[Tensor | None]) -> Tensor:
    pairs = zip(losses, weights, strict=True)
    return torch.stack([loss.view(()) if weight is None else (loss * weight).sum() for loss, weight in pairs]).sum()


class RecordingHook(TransientHook):
    """Records the calls of one module. It is both the forward pre-hook and the forward hook."""

    def __init__(self, module: nn.Module, records_compiled_calls: bool) -> None:
        self._records_compiled_calls = records_compiled_calls
        # The call in progress in each thread.
        self._pending_calls: dict[int, ModuleCall] = {}
        self._handles = [
            module.register_forward_pre_hook(self, prepend=True, with_kwargs=True),
            module.register_forward_hook(self, with_kwargs=True),
        ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._pending_calls.clear()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *outputs: Any) -> None:
        if self._records_compiled_calls or not torch.compiler.is_compiling():
            self._record(module, args, kwargs, outputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
        call = self._pending_calls.pop(threading.get_ident(), None)
        # Compiled code may still call a hook that was removed.
        is_active = self._handles and _thread_state.is_recording
        if is_active and torch.is_grad_enabled() and not torch.compiler.is_exporting():
            with disable_subclass_overrides():
                if not outputs:
                    call = ModuleCall(module, *map_leaves(clone_constant, (args, kwargs)))
                    self._pending_calls[threading.get_ident()] = call
                elif call is not None:
                    call.record_result(outputs, call.generator_states or {})


def register_hooks(module: nn.Module, records_compiled_calls: bool = True) -> list[RecordingHook]:
    """Records the calls of `module`, or those of its children if it is a container without a `forward`."""
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        return [hook for child in module.children() for hook in register_hooks(child, records_compiled_calls)]
    return [RecordingHook(module, records_compiled_calls)]
