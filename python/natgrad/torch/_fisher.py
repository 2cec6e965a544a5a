"""The Fisher information of a model on some data."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor, nn

from natgrad import _native
from natgrad._config import FisherConfig
from natgrad.torch._backend import TorchBackend
from natgrad.torch._curvature.dataset import Dataset
from natgrad.torch._flags import disable_tf32
from natgrad.torch._settings import DEFAULTS, normalize_name
from natgrad.torch._tracing.trace import pause_recording

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

# `kind="auto"` is exact if that takes at most this many backward passes for each batch.
_MAX_EXACT_PASS_COUNT: int = DEFAULTS["max_fisher_pass_count"]
# A small `noise_std` makes the posterior's damping smaller than the rounding errors of these structures in float32.
_FLOAT64_STRUCTURES = ("dense", "block", "sample-space", "kfac", "ekfac")
_MAX_FLOAT64_PARAMETER_COUNT: int = DEFAULTS["large_model_parameter_count"]


def _accumulate_fisher(dataset: Dataset, config: FisherConfig) -> _native.TensorFisher:
    """Uses float64 for a small regression model, unless that exceeds the memory limit. It updates `dataset.layout`."""

    def accumulate(dtype: torch.dtype) -> _native.TensorFisher:
        dataset.set_dtype(dtype)
        return _native.TensorFisher(TorchBackend(dtype, dataset.layout.device), dataset.layout.shapes, config, dataset)

    model_dtype = dataset.layout.dtype
    is_small = sum(parameter.numel() for parameter in dataset.parameters) <= _MAX_FLOAT64_PARAMETER_COUNT
    if (
        model_dtype != torch.float64
        and dataset.is_squared_error
        and is_small
        and config.structure in _FLOAT64_STRUCTURES
    ):
        try:
            return accumulate(torch.float64)
        except MemoryError:
            if not dataset.can_restart:
                raise
    return accumulate(model_dtype)


class Fisher:
    """The Fisher F of a loss as it is reduced, at the parameter values when `fisher` created it.

    Vectors are flat, and hold the parameters that require a gradient in the order of `model.parameters()`.
    Damping λ always means F + λI exactly.

    Attributes:
        rows: The number of rows in the data.
        structure: The representation of the matrix, such as "kfac".
        kind: "exact", "sampled" or "empirical".
        shape: The shape of the matrix.
    """

    def __init__(self, dataset: Dataset, kind: str, config: FisherConfig) -> None:
        self.structure, self.kind, self._dataset = dataset.structure, kind, dataset
        self._sizes = [parameter.numel() for parameter in dataset.parameters]
        self.shape = (sum(self._sizes),) * 2
        # The dtype of results. The core may compute in a higher precision.
        self._dtype = dataset.layout.dtype
        self._core = _accumulate_fisher(dataset, config._replace(structure=self.structure, kind=kind))
        self._layout = dataset.layout
        self.rows = sum(dataset.row_counts.values())
        # The core stores a mean over its own row count.
        self._scale = self._core.rows() / (self.rows if dataset.is_mean else 1)
        if self.structure == "identity":
            self._scale = 1.0

    def _to_matrices(self, vector: Tensor) -> list[Tensor]:
        parts = zip(vector.split_with_sizes(self._sizes), self._layout.parameters, strict=True)
        return self._layout.gather(
            {index: part.reshape(parameter.shape) for index, (part, parameter) in enumerate(parts)}
        )

    def _to_vector(self, matrices: Iterable[Tensor]) -> Tensor:
        return torch.cat([part.flatten() for _, part in sorted(self._layout.scatter(matrices).items())])

    def _apply_to_columns(self, operation: Callable[[list[Tensor]], list[Tensor]], vectors: Any) -> Tensor:
        vectors = torch.as_tensor(vectors).detach().to(self._layout.device, self._layout.dtype)
        if vectors.ndim not in (1, 2) or len(vectors) != self.shape[0]:
            raise ValueError(
                f"the vector has shape {tuple(vectors.shape)}: expected {self.shape[0]} numbers, one for each "
                "parameter element that requires a gradient, or a matrix of such columns"
            )
        with torch.no_grad(), disable_tf32(self._layout.device):
            results = [
                self._to_vector(operation(self._to_matrices(column))) for column in vectors.reshape(len(vectors), -1).T
            ]
        return torch.stack(results, 1) if vectors.ndim == 2 else results[0]

    def __matmul__(self, vectors: Any) -> Tensor:
        """Fv, for a vector or for each column of a matrix."""
        return self._apply_to_columns(self._core.multiply, vectors).mul_(self._scale).to(self._dtype)

    def solve(self, vectors: Any, damping: float = 0.0) -> Tensor:
        """(F + λI)⁻¹v. The factorization for the last damping is cached."""
        return self._solve_in_core_dtype(vectors, damping).to(self._dtype)

    def _solve_in_core_dtype(self, vectors: Any, damping: float) -> Tensor:
        return self._apply_to_columns(
            lambda matrices: self._core.solve(matrices, self._scale_damping(damping)), vectors
        ).div_(self._scale)

    def _scale_damping(self, damping: float) -> float:
        return damping / self._scale if damping >= 0 else damping

    def quadratic_form(self, vector: Tensor) -> Tensor:
        """vᵀFv, which is about twice the KL divergence of the step v. It can be differentiated in v."""
        product = (self @ vector).to(vector)
        return 2 * product.dot(vector) - product.dot(vector.detach())

    def diagonal(self) -> Tensor:
        with disable_tf32(self._layout.device):
            return self._to_vector(self._core.diagonal()).mul_(self._scale).to(self._dtype)

    def trace(self) -> float:
        return float(self.diagonal().sum())

    def log_determinant(self, damping: float = 0.0) -> float:
        """ln det(F + λI)."""
        with disable_tf32(self._layout.device):
            return self._core.log_determinant(self._scale_damping(damping)) + self.shape[0] * math.log(self._scale)

    def sample(self, count: int, damping: float = 0.0, *, seed: int | None = None) -> Tensor:
        """Samples from N(0, (F + λI)⁻¹), as rows. Without `seed`, PyTorch's global generator provides one."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        seeds = torch.randint(2**62, (count,), generator=generator).tolist()
        with disable_tf32(self._layout.device):
            samples = [
                self._to_vector(self._core.draw(self._scale_damping(damping), sample_seed)) for sample_seed in seeds
            ]
        return torch.stack(samples).div_(math.sqrt(self._scale)).to(self._dtype)

    def to_dense(self) -> Tensor:
        with disable_tf32(self._layout.device):
            dense: Tensor = self._core.dense()
        indices = torch.arange(len(dense), device=dense.device).split_with_sizes(
            [a * b for a, b in self._layout.shapes]
        )
        order = self._to_vector(chunk.view(shape) for chunk, shape in zip(indices, self._layout.shapes, strict=True))
        return dense.index_select(0, order).gather(1, order.expand_as(dense)).mul_(self._scale).to(self._dtype)

    def to_linear_operator(self) -> "LinearOperator":
        """Returns an operator for SciPy's solvers and eigenvalue routines."""
        from scipy.sparse.linalg import LinearOperator

        def multiply(vectors: Any) -> Any:
            return (self @ vectors.copy()).cpu().numpy()

        dtype = str(self._dtype).removeprefix("torch.")
        return LinearOperator(self.shape, multiply, multiply, multiply, dtype, multiply)

    def posterior(self, prior_precision: float, noise_std: float | None = None) -> "Posterior":
        """The Laplace approximation about the model's parameters, for a normal prior of this precision.

        Each predicted variable counts as one observation, however the loss was scaled. A squared error needs
        `noise_std`, the standard deviation of its targets about their means, which is 1 by default.
        """
        if not 0 <= prior_precision < math.inf:
            raise ValueError(f"prior_precision is {prior_precision}: it must be finite and >= 0")
        if noise_std is not None and not (noise_std > 0 and self._dataset.is_squared_error):
            raise ValueError(f"noise_std is {noise_std}: it must be > 0, and requires a squared-error loss")
        return Posterior(self, self._dataset.compute_likelihood_scale() / (noise_std or 1) ** 2, prior_precision)

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Fisher and its posterior cannot be pickled or deep-copied: keep the tensor that diagonal() or "
            "to_dense() returns, or compute the Fisher again"
        )


class Posterior:
    """A normal distribution about the model's parameters, whose precision is that of the data plus the prior's."""

    def __init__(self, fisher: Fisher, scale: float, prior_precision: float) -> None:
        self._fisher, self._scale, self._damping = fisher, scale, prior_precision / scale
        self._prior_precision = prior_precision

    @contextlib.contextmanager
    def _translate_damping_errors(self) -> Iterator[None]:
        """The core's errors refer to the damping, which is not a parameter of the posterior."""
        try:
            yield
        except ValueError as error:
            if "raise the damping" not in str(error):
                raise
            raise ValueError(
                f"the posterior's precision is too ill-conditioned at prior_precision={self._prior_precision:g}: "
                "increase prior_precision or noise_std, or compute the Fisher of model.double(). For "
                "structure='matrix-free', increase iterations or tolerance"
            ) from error

    def __matmul__(self, vectors: Any) -> Tensor:
        """The covariance times a vector or a matrix."""
        with self._translate_damping_errors():
            return self._fisher.solve(vectors, self._damping).div_(self._scale)

    def covariance(self) -> Tensor:
        return self @ torch.eye(self._fisher.shape[0])

    def variance(self, gradients: Tensor) -> Tensor:
        """The variance of a linearized function of the parameters, for its gradient or for each row of them."""
        columns = gradients.detach().movedim(-1, 0)
        # The sum cancels heavily where the data constrain the function, so it precedes the rounding.
        with self._translate_damping_errors():
            products = self._fisher._solve_in_core_dtype(columns, self._damping)
        return (products * columns.to(products)).sum(0).div_(self._scale).to(self._fisher._dtype)

    def sample(self, count: int, *, seed: int | None = None) -> Tensor:
        """Returns samples as rows, to be added to the parameters."""
        with self._translate_damping_errors():
            return self._fisher.sample(count, self._damping, seed=seed).div_(math.sqrt(self._scale))

    def log_determinant(self) -> float:
        """Returns the log determinant of the precision, as needed for the marginal likelihood."""
        with self._translate_damping_errors():
            return self._fisher.log_determinant(self._damping) + self._fisher.shape[0] * math.log(self._scale)


def fisher(
    model: nn.Module,
    loss_fn: Callable[..., Tensor] | None,
    batches: Iterable[Any],
    structure: str = "kfac",
    kind: str = "auto",
    *,
    memory: float | None = None,
    tolerance: float | None = None,
    iterations: int | None = None,
    seed: int = 0,
) -> Fisher:
    """The Fisher information of a model, in its current mode, on some data.

    Args:
        model: Any module.
        loss_fn: Takes the outputs and the targets. It is None for a model that returns its own mean loss.
        batches: Pairs (inputs, targets), or without a `loss_fn` the inputs alone. A tuple of inputs is passed as
            arguments, and a dictionary as keywords. They are read once.
        structure: "dense", "sample-space", "matrix-free", "block", "diagonal", "kfac" or "ekfac".
        kind: "exact", "sampled" or "empirical". "auto" is exact where that is affordable, and else sampled.
        memory: The memory limit in megabytes, by default 2,000.
        tolerance: The relative residual at which a matrix-free solve stops.
        iterations: The maximum number of iterations of a matrix-free solve.
        seed: Seeds the sampled kind, and any dropout.
    """
    structure, kind = normalize_name(structure), normalize_name(kind)
    if structure == "whitening":
        raise ValueError("structure is 'whitening', which only an optimizer has: use 'kfac' for a Fisher")
    config = FisherConfig(
        structure, None if kind == "auto" else kind, memory, tolerance=tolerance, iterations=iterations
    )
    _native.TensorFisher.check_config(config)
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    with pause_recording(), torch.inference_mode(False), torch.no_grad(), disable_tf32(device):
        dataset = Dataset(model, loss_fn, batches, structure, seed)
        if kind == "auto":
            kind = (
                "exact"
                if dataset.exact_pass_count <= _MAX_EXACT_PASS_COUNT or structure == "matrix-free"
                else "sampled"
            )
        return Fisher(dataset, kind, config)
