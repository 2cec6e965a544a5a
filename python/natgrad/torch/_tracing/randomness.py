"""Repeats the random numbers of a recorded call with private generators, so other threads see no repeats."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from natgrad.torch._compat import DispatchMode, get_next_sequence_number, list_argument_names
from natgrad.torch._tracing.pytree import iterate_tensors

GeneratorStates = Mapping[torch.device, Tensor]

_CPU = torch.device("cpu")


def get_global_states(tensors: Iterable[Tensor]) -> GeneratorStates:
    """Returns the states of the global generators of the CPU and of the CUDA devices of `tensors`."""
    return {device: _get_global_generator(device).get_state() for device in {_CPU, *_list_cuda_devices(tensors)}}


def has_advanced(states: GeneratorStates) -> bool:
    """Whether any thread has drawn from a global generator since `states` was read."""
    return not all(torch.equal(state, _get_global_generator(device).get_state()) for device, state in states.items())


def _list_cuda_devices(tensors: Iterable[Tensor]) -> list[torch.device]:
    return [tensor.device for tensor in tensors if tensor.is_cuda]


def _get_global_generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


@functools.cache
def _find_generator_overload(operator: Any) -> tuple[Any, int] | None:
    """Returns the overload that has the same arguments and a generator, and the index of that argument."""
    expected = [name for name in list_argument_names(operator) if name != "generator"]
    packet = operator.overloadpacket
    for overload in (operator, *(getattr(packet, name) for name in packet.overloads())):
        names = list_argument_names(overload)
        if "generator" in names and [name for name in names if name != "generator"] == expected:
            return overload, names.index("generator")
    return None


class PrivateGeneratorMode(DispatchMode):  # type: ignore[no-untyped-call]
    """Redirects this thread's draws from the global generators to private ones, which start at `states`.

    Args:
        keeps_history: Whether to keep the states before each draw, for `rewind_to_node`.
    """

    # Operators such as `torch.cond` would otherwise raise. They have no tags.
    supports_higher_order_operators = True

    def __init__(self, states: GeneratorStates, keeps_history: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generators = {device: torch.Generator(device).set_state(state) for device, state in states.items()}
        self._keeps_history = keeps_history
        # For each draw, the next autograd sequence number and the states before the draw.
        self._history: list[tuple[int, GeneratorStates]] = []

    @contextlib.contextmanager
    def rewind_to_node(self, sequence_number: int) -> Iterator[None]:
        """Within the context, the draws repeat those that followed the creation of this autograd node."""
        current_states, draw_count = self._get_states(), len(self._history)
        self._set_states(next((states for number, states in self._history if number > sequence_number), current_states))
        try:
            yield
        finally:
            self._set_states(current_states)
            del self._history[draw_count:]

    def _get_states(self) -> GeneratorStates:
        return {device: generator.get_state() for device, generator in self._generators.items()}

    def _set_states(self, states: GeneratorStates) -> None:
        for device, state in states.items():
            self._generators[device].set_state(state)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        device = torch.device(kwargs.get("device") or next((tensor.device for tensor in iterate_tensors(args)), _CPU))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if (generator := self._generators.get(device)) is None:
            return func(*args, **kwargs)
        if self._keeps_history:
            self._history.append((get_next_sequence_number(), self._get_states()))
        if (found := _find_generator_overload(func)) is None:
            return _run_without_generator_argument(func, args, kwargs, generator)
        overload, index = found
        if index < len(args):
            return overload(*args[:index], args[index] or generator, *args[index + 1 :], **kwargs)
        return overload(*args, **kwargs | {"generator": kwargs.get("generator") or generator})


def _run_without_generator_argument(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], generator: torch.Generator
) -> Any:
    if generator.device.type == "cpu":
        if operator is not torch.ops.aten.native_dropout.default or args[2] is False:
            # The other such CPU kernels, such as fused attention, have the tag but do not draw.
            return operator(*args, **kwargs)
        inputs, keep_probability = args[0], 1 - args[1]
        mask = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(keep_probability, generator=generator)
        return inputs * mask * (keep_probability and 1 / keep_probability), mask
    # CUDA's fused dropout and attention can only use the device's generator, which is swapped for this one call.
    global_generator = _get_global_generator(generator.device)
    global_state = global_generator.get_state()
    global_generator.set_state(generator.get_state())
    try:
        return operator(*args, **kwargs)
    finally:
        generator.set_state(global_generator.get_state())
        global_generator.set_state(global_state)
