"""Recomputes a recorded loss: eagerly, in at least float32, and without changing the model's state."""

import copy
import random
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from natgrad.torch._compat import replace_module_tensors
from natgrad.torch._flags import EAGER_EXECUTION, UNFUSED_ATTENTION, UNFUSED_RNN
from natgrad.torch._losses.matching import find_terms
from natgrad.torch._precision import HALF_TYPES, upcast_to_float32
from natgrad.torch._random import create_generator, sample_signs
from natgrad.torch._tracing.checkpoints import CheckpointBypassMode, has_reentrant_checkpoint
from natgrad.torch._tracing.graph import compute_gradients
from natgrad.torch._tracing.pytree import iterate_tensors, map_leaves
from natgrad.torch._tracing.randomness import PrivateGeneratorMode
from natgrad.torch._tracing.trace import (
    ModuleCall,
    NodeOutput,
    Trace,
    TraceNode,
    clone_constant,
    is_in_place,
    pause_recording,
)

_GENERATOR_TYPES = {torch.Generator, np.random.Generator, np.random.RandomState, random.Random}
_HOOKS_DISABLED_MESSAGE = "saved tensor hooks are disabled while natgrad replays a model without checkpoints"

# What earlier replays have shown about a module. Both cases need a slower or more intrusive replay.
_modules_with_checkpoints: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_modules_with_python_randomness: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Replay:
    """A new autograd graph of a trace, with `values` in place of the parameters at those indices.

    Attributes:
        terms: The likelihood terms of the loss.
        leaves: For each parameter, the tensor that represents it in the graph.
        indices_by_id: The index of each parameter and of each leaf, by its `id`.
    """

    def __init__(
        self,
        trace: Trace,
        parameters: Sequence[Tensor],
        values: Mapping[int, Tensor],
        is_twice_differentiable: bool = False,
    ) -> None:
        trace.check_shapes()
        self.trace, self._parameters, self._values = trace, parameters, values
        self._is_twice_differentiable = is_twice_differentiable
        self._called_modules = {call.function for call in trace.calls}
        self._substitutes: dict[int, Tensor] = {
            id(parameters[index]): nn.Parameter(upcast_to_float32(value.detach())) for index, value in values.items()
        }
        with ExitStack() as stack, pause_recording(), torch.enable_grad():
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            self.loss = self._run_repeatably()
            self.terms = find_terms(self.loss, trace)
        trace.was_replayed = True
        self.leaves = [self._substitutes.get(id(parameter), parameter) for parameter in parameters]
        self.indices_by_id = {
            id(tensor): index for tensors in (parameters, self.leaves) for index, tensor in enumerate(tensors)
        }

    def _run_repeatably(self) -> Tensor:
        """Two replays must draw the same random numbers, or their difference would be mistaken for curvature.

        The global generators of Python and NumPy cannot be redirected, and restoring them would make other threads
        repeat their draws. So with several threads, they are restored only if the loss is seen to depend on them.
        """
        if threading.active_count() > 1 and not self._is_marked(_modules_with_python_randomness):
            if self.trace.was_replayed:
                return self._run_without_checkpoints()
            initial_states = _get_python_random_states()
            loss = self._run_without_checkpoints()
            if _get_python_random_states() == initial_states:
                return loss
            loss = loss.detach()
            if torch.allclose(loss, second_loss := self._run_without_checkpoints(), 1e-6, 0, equal_nan=True):
                return second_loss
            del second_loss
            _modules_with_python_randomness.update(self._called_modules)
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state(legacy=False))
            return self._run_without_checkpoints()

    def _is_marked(self, marked_modules: weakref.WeakSet[nn.Module]) -> bool:
        return any(module in marked_modules for module in self._called_modules)

    def _run_without_checkpoints(self) -> Tensor:
        """Bypassing checkpoints slows down every operation, so it starts only after a replay has met one."""
        if not self._is_marked(_modules_with_checkpoints):
            try:
                # A non-reentrant checkpoint installs such hooks.
                with torch.autograd.graph.disable_saved_tensors_hooks(_HOOKS_DISABLED_MESSAGE):
                    loss = self._run_nodes(bypasses_checkpoints=False)
                if self.trace.was_replayed or not has_reentrant_checkpoint(loss):
                    return loss
            except RuntimeError as error:
                if _HOOKS_DISABLED_MESSAGE not in str(error):
                    raise
            _modules_with_checkpoints.update(self._called_modules)
        loss = self._run_nodes(bypasses_checkpoints=True)
        if not self.trace.was_replayed and has_reentrant_checkpoint(loss):
            raise RuntimeError(
                "a reentrant activation checkpoint cannot be replayed if it is outside the model, or if its output "
                "goes directly into a custom autograd Function: pass use_reentrant=False to checkpoint()"
            )
        return loss

    def _run_nodes(self, bypasses_checkpoints: bool) -> Tensor:
        outputs: dict[TraceNode, list[Tensor]] = {}
        with self._isolate_modules():
            for node in self.trace.nodes:
                outputs[node] = self._run_node(node, outputs, bypasses_checkpoints)
        return outputs[self.trace.loss.node][self.trace.loss.index]

    def _run_node(
        self, node: TraceNode, outputs: dict[TraceNode, list[Tensor]], bypasses_checkpoints: bool
    ) -> list[Tensor]:
        if (arguments := self.trace.arguments[node]) is None:
            raise RuntimeError("the loss uses outputs from before the last step: call the model again, or detach them")
        function = node.function
        may_modify_inputs = isinstance(node, ModuleCall) or is_in_place(function) or function is functional.batch_norm

        def resolve_argument(value: Any) -> Any:
            if type(value) is NodeOutput:
                return outputs[value.node][value.index]
            return self._get_substitute(clone_constant(value) if may_modify_inputs else value)

        args, kwargs = map_leaves(resolve_argument, arguments.tree)
        if isinstance(node, ModuleCall) and node.function.training != node.is_training:
            node.function.train(node.is_training)
        with ExitStack() as stack:
            generator_mode = None
            if node.generator_states is not None:
                generator_mode = stack.enter_context(PrivateGeneratorMode(node.generator_states, bypasses_checkpoints))
            if bypasses_checkpoints and isinstance(node, ModuleCall):
                with (bypass_mode := CheckpointBypassMode(generator_mode)):
                    result = function(*args, **kwargs)
                return list(map(bypass_mode.resolve_tensor, iterate_tensors(result)))
            result = function(*args, **kwargs)
        return list(iterate_tensors(args[0] if is_in_place(function) and args else result))

    def _get_substitute(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.dtype in HALF_TYPES and id(value) not in self._substitutes:
            if not isinstance(value, nn.Parameter):
                return value.float()
            self._substitutes[id(value)] = nn.Parameter(value.detach().float(), value.requires_grad)
        return self._substitutes.get(id(value), value)

    @contextmanager
    def _isolate_modules(self) -> Iterator[None]:
        """Gives the modules substitute parameters and copies of their buffers and generators, and selects kernels."""
        modules = {module for root in self._called_modules for module in root.modules()}
        with ExitStack() as stack, EAGER_EXECUTION:
            # Fused recurrent layers hide their matrix products, and fused attention has no second derivative.
            if any(isinstance(module, nn.RNNBase) for module in modules):
                stack.enter_context(UNFUSED_RNN)
            if self._is_twice_differentiable:
                stack.enter_context(UNFUSED_ATTENTION)
            stack.callback(_restore_attributes, [(module, vars(module).copy()) for module in modules])
            for module in modules:
                replace_module_tensors(module, lambda tensor: self._get_substitute(clone_constant(tensor)))
                attributes = vars(module)
                attributes.update(
                    {
                        name: copy.deepcopy(value)
                        for name, value in attributes.items()
                        if type(value) in _GENERATOR_TYPES
                    }
                )
                # Accelerate wraps `forward` in autocast, and keeps the original under this name.
                if "_original_forward" in attributes:
                    attributes["forward"] = attributes["_original_forward"]
            yield

    def compute_vjp(self, vectors: Sequence[Tensor], indices: Sequence[int]) -> dict[int, Tensor]:
        """Returns Jᵀv for the parameters at `indices`, given one vector for each term."""
        leaves = {index: self.leaves[index] for index in indices}
        return compute_gradients([term.values for term in self.terms], vectors, leaves)

    @cached_property
    def _differentiable_vjp(self) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Random vectors u, and Jᵀu as a function of them."""
        values = [term.values for term in self.terms]
        generator = create_generator(values[0].device, 0)
        vectors = [sample_signs(value.shape, value, generator).requires_grad_() for value in values]
        leaves = {index: leaf for index, leaf in enumerate(self.leaves) if leaf.requires_grad}
        return vectors, compute_gradients(values, vectors, leaves, create_graph=True)

    def compute_jvp(self, tangents: Mapping[int, Tensor]) -> list[Tensor]:
        """Returns Jv for each term, as the derivative of Jᵀu with respect to u."""
        try:
            vectors, vjps = self._differentiable_vjp
            indices = [index for index in tangents if index in vjps and vjps[index].requires_grad]
            gradients = compute_gradients(
                [vjps[index] for index in indices], [tangents[index] for index in indices], dict(enumerate(vectors))
            )
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            return self._estimate_jvp(tangents)
        jvps = [gradients[index] if index in gradients else torch.zeros_like(u) for index, u in enumerate(vectors)]
        # An operation without a second derivative may silently drop its part of Jv, which violates uᵀ(Jv) = (Jᵀu)ᵀv.
        with torch.no_grad():
            summands = [u * jvp for u, jvp in zip(vectors, jvps, strict=True)]
            summands += [-vjps[index] * tangent for index, tangent in tangents.items() if index in vjps]
            difference = torch.stack([summand.sum() for summand in summands]).sum()
            is_inconsistent = difference.abs() > 1e-3 * torch.stack([summand.norm() for summand in summands]).sum()
        return self._estimate_jvp(tangents) if is_inconsistent else jvps

    def _estimate_jvp(self, tangents: Mapping[int, Tensor]) -> list[Tensor]:
        """Uses central differences, for a model that cannot be differentiated twice."""
        weights = {index: self.leaves[index].detach() for index in tangents}
        weight_norm, tangent_norm = (
            torch.stack([tensor.norm() for tensor in tensors.values()]).norm() for tensors in (weights, tangents)
        )
        epsilon = max(torch.finfo(weight.dtype).eps for weight in weights.values())
        step_size = epsilon ** (1 / 3) * weight_norm.clamp_min(1) / tangent_norm.clamp_min(1e-30)

        def evaluate_terms(offset: Tensor) -> list[Tensor]:
            moved = {index: weight + (offset * tangents[index]).to(weight.dtype) for index, weight in weights.items()}
            replay = Replay(self.trace, self._parameters, {**self._values, **moved})
            return [term.detached_values for term in replay.terms]

        pairs = zip(evaluate_terms(step_size), evaluate_terms(-step_size), strict=True)
        # A masked logit is infinite in both replays.
        return [(after - before).where(after != before, 0) / (2 * step_size) for after, before in pairs]


def _get_python_random_states() -> tuple[object, object]:
    numpy_state: Any = np.random.get_state(legacy=False)
    state_bytes = map_leaves(lambda leaf: leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf, numpy_state)
    return random.getstate(), state_bytes


def _restore_attributes(saved: list[tuple[nn.Module, dict[str, Any]]]) -> None:
    for module, attributes in saved:
        vars(module).clear()
        vars(module).update(attributes)
