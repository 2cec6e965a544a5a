"""Temporary overrides of PyTorch's process-wide kernel selection flags, which have no thread-local form."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch


class _SharedOverride:
    """A reentrant context: the first thread to enter applies the override, and the last to exit restores the flags."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._create_context, self._lock = create_context, threading.Lock()
        self._entry_count, self._stack = 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._stack.enter_context(self._create_context())
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._stack.close()


@contextlib.contextmanager
def _disable_fused_rnn() -> Iterator[None]:
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


@contextlib.contextmanager
def _disable_fused_attention() -> Iterator[None]:
    """Unlike `sdpa_kernel`, this context can be exited by another thread."""
    with ExitStack() as stack:
        cuda: Any = torch.backends.cuda
        for is_enabled, set_enabled in (
            (cuda.math_sdp_enabled, cuda.enable_math_sdp),
            (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
            (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
            (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        ):
            stack.callback(set_enabled, is_enabled())
            set_enabled(set_enabled is cuda.enable_math_sdp)
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    """The getter does not tell whether a value is inherited, so inheritance is restored if it gives that value."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


@contextlib.contextmanager
def _use_ieee_precision(
    operations: Sequence[Any], get_legacy: Callable[[], Any], set_legacy: Callable[[Any], None], legacy_ieee: object
) -> Iterator[None]:
    """PyTorch has a legacy flag beside `fp32_precision`, and its getter raises if the two disagree."""
    precisions = [operation.fp32_precision for operation in operations]
    with ExitStack() as stack:
        if not {"none", "ieee"}.issuperset(precisions):
            for operation, precision in zip(operations, precisions, strict=True):
                stack.callback(_restore_precision, operation, precision)
            with contextlib.suppress(RuntimeError):
                stack.callback(set_legacy, get_legacy())
                set_legacy(legacy_ieee)
            for operation in operations:
                operation.fp32_precision = "ieee"
        yield


def _use_ieee_products() -> AbstractContextManager[None]:
    mkldnn: Any = torch.backends.mkldnn
    return _use_ieee_precision(
        [torch.backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn],
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
        "highest",
    )


def _use_ieee_cudnn() -> AbstractContextManager[None]:
    cudnn: Any = torch.backends.cudnn
    return _use_ieee_precision(
        [cudnn.conv, cudnn.rnn], lambda: cudnn.allow_tf32, lambda value: setattr(cudnn, "allow_tf32", value), False
    )


EAGER_EXECUTION = _SharedOverride(lambda: torch.compiler.set_stance("force_eager"))
UNFUSED_ATTENTION = _SharedOverride(_disable_fused_attention)
UNFUSED_RNN = _SharedOverride(_disable_fused_rnn)
_IEEE_PRODUCTS = _SharedOverride(_use_ieee_products)
_IEEE_CUDNN = _SharedOverride(_use_ieee_cudnn)


@contextlib.contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Computes float32 products in full precision. TF32's rounding errors exceed the finite differences of a replay
    and the small eigenvalues of a factor."""
    with _IEEE_PRODUCTS, _IEEE_CUDNN if device.type == "cuda" else contextlib.nullcontext():
        yield
