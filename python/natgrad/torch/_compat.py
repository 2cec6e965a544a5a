"""Every private PyTorch name that the package uses. `test_torch_compat.py` checks that they exist."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch

# The identity autograd Function that DistributedDataParallel applies to a model's outputs.
DDP_OUTPUT_OPERATION = "_DDPSink"


def foreach_norm(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the Euclidean norm of each tensor."""
    return list(torch._foreach_norm(list(tensors))) if tensors else []


def foreach_mul(tensors: Sequence[Tensor], factor: float) -> list[Tensor]:
    return list(torch._foreach_mul(list(tensors), factor)) if tensors else []


def foreach_mul_(tensors: Sequence[Tensor], factor: float | Tensor | Sequence[float] | Sequence[Tensor]) -> None:
    """`factor` is one scalar for all tensors, or a list with a factor for each."""
    if tensors:
        torch._foreach_mul_(list(tensors), factor)  # type: ignore[arg-type]


def foreach_add_(tensors: Sequence[Tensor], others: Sequence[Tensor], alpha: float = 1.0) -> None:
    if tensors:
        torch._foreach_add_(list(tensors), list(others), alpha=alpha)


def foreach_copy_(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


def disable_autocast() -> AbstractContextManager[Any]:
    """Disables autocast on all devices, in this thread. Use the result directly in a `with` statement."""
    context: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return context


def unwrap_compiled(model: nn.Module) -> nn.Module:
    """Returns the module that `torch.compile` wrapped, or `model` itself."""
    return getattr(model, "_orig_mod", model)


def get_active_ddp_module() -> DistributedDataParallel | None:
    """Returns the wrapper whose forward pass is running, in any thread."""
    module: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
    return module


def is_join_enabled(ddp_module: DistributedDataParallel) -> bool:
    """Whether `join()` was enabled, so that other ranks may have run out of inputs. It stays set after the context."""
    return bool(ddp_module._join_config.enable)


def disable_subclass_overrides() -> AbstractContextManager[Any]:
    """Disables `__torch_function__` of tensor subclasses. Use the result directly in a `with` statement."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def is_inside_custom_function() -> bool:
    """Whether the `forward` of a custom autograd Function is running, which disables forward-mode gradients."""
    return not torch._C._is_fwd_grad_enabled()


def get_version(tensor: Tensor) -> int:
    """Returns the counter that in-place operations increment."""
    return tensor._version


def replace_module_tensors(module: nn.Module, replace: Callable[[Any], Any]) -> None:
    """Gives `module` new dictionaries of its direct parameters and buffers. The old ones are not modified."""
    for attribute, tensors in (("_parameters", module._parameters), ("_buffers", module._buffers)):
        if tensors:
            vars(module)[attribute] = {name: replace(tensor) for name, tensor in tensors.items()}


def get_saved(node: Any, name: str) -> Any:
    """Returns an argument or result that an autograd node saved for its backward pass."""
    return getattr(node, f"_saved_{name}")


def get_optional_saved(node: Any, name: str) -> Any:
    """Like `get_saved`, but returns None if this type of node does not save `name`."""
    return getattr(node, f"_saved_{name}", None)


def get_output_shape(node: Any, index: int = 0) -> tuple[int, ...]:
    """Returns the shape of an output of an autograd node's forward operation."""
    return tuple(node._input_metadata[index].shape)


def get_sequence_number(node: Any) -> int:
    """Each thread numbers its autograd nodes in the order of their creation."""
    number: int = node._sequence_nr()
    return number


def get_next_sequence_number() -> int:
    number: int = torch._C._autograd._get_sequence_nr()
    return number


def replace_checkpoint_hooks() -> None:
    """Makes the innermost non-reentrant checkpoint of this thread, if any, save tensors instead of discarding them.

    The checkpoint pops the replacement when it exits.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        torch._C._autograd._pop_saved_tensors_default_hooks()
        torch._C._autograd._push_saved_tensors_default_hooks(Tensor.detach, lambda tensor: tensor)


def list_argument_names(operator: Any) -> list[str]:
    """`operator` is an overload of an ATen operator."""
    return [argument.name for argument in operator._schema.arguments]


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A dispatch mode that is only thread-local. Entering the base class also sets process-wide flags."""

    def __enter__(self) -> Self:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _python_dispatch._pop_mode()
