"""The likelihood families of loss terms. Each is parameterized by values in which its Fisher is diagonal."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class Term(ABC):
    """A weighted sum of negative log-likelihoods."""

    # Whether each predicted variable has exactly one output.
    is_elementwise = True

    def __init__(self, values: Tensor, weights: Tensor, targets: Tensor | float = 0.0) -> None:
        """`values` has an autograd graph. `weights` has one element for each predicted variable."""
        self.values, self.detached_values, self.weights, self.targets = values, values.detach(), weights, targets
        # The autograd node of the layer whose outputs map to the values elementwise, if there is one.
        self.source_node: object = None

    @cached_property
    def information(self) -> Tensor:
        """The diagonal of the weighted Fisher of the values."""
        return self.weights * self._compute_unit_information()

    def compute_score(self) -> Tensor:
        """Returns the gradient at the data's targets, scaled so that its outer product is the empirical Fisher."""
        return self.weights.sqrt() * self._compute_unit_score()

    def compute_quadratic_form(self, tangent: Tensor) -> Tensor:
        """Returns tᵀHt. Elements without information are ignored, since the tangent of a masked logit may be NaN."""
        return (self.information * tangent.square()).where(self.information > 0, 0).sum()

    def compute_kl(self, new_values: Tensor) -> Tensor:
        return (self.weights * self._compute_unit_kl(new_values)).where(self.weights > 0, 0).sum()

    @abstractmethod
    def _compute_unit_information(self) -> Tensor: ...

    @abstractmethod
    def _compute_unit_score(self) -> Tensor: ...

    @abstractmethod
    def _compute_unit_kl(self, new_values: Tensor) -> Tensor: ...


class SquaredError(Term):
    """The values are the residuals of a Gaussian with variance 1."""

    def _compute_unit_information(self) -> Tensor:
        return torch.ones_like(self.detached_values)

    def _compute_unit_score(self) -> Tensor:
        return self.detached_values

    def _compute_unit_kl(self, new_values: Tensor) -> Tensor:
        return (new_values - self.detached_values).square() / 2


class Bernoulli(Term):
    """The values are logits."""

    def _compute_unit_information(self) -> Tensor:
        return self.detached_values.sigmoid() * (-self.detached_values).sigmoid()

    def _compute_unit_score(self) -> Tensor:
        return self.detached_values.sigmoid() - self.targets

    def _compute_unit_kl(self, new_values: Tensor) -> Tensor:
        return (
            logsigmoid(-self.detached_values)
            - logsigmoid(-new_values)
            + self.detached_values.sigmoid() * (self.detached_values - new_values)
        )


class Poisson(Term):
    """The values are log rates."""

    def _compute_unit_information(self) -> Tensor:
        return self.detached_values.exp()

    def _compute_unit_score(self) -> Tensor:
        return self.detached_values.exp() - self.targets

    def _compute_unit_kl(self, new_values: Tensor) -> Tensor:
        rates = self.detached_values.exp()
        return new_values.exp() - rates - (rates * (new_values - self.detached_values)).where(rates > 0, 0)


class Categorical(Poisson):
    """The values are log probabilities, and `targets` holds the loss's derivatives with respect to them.

    Because the probabilities sum to 1, they have the Fisher and the KL divergence of Poisson rates.
    """

    is_elementwise = False

    def compute_score(self) -> Tensor:
        return (self.targets / self.weights.sqrt()).where(self.weights > 0, 0)


class HeteroscedasticGaussian(Term):
    """The last dimension of the values holds a Gaussian's residual and its log variance."""

    is_elementwise = False

    def _compute_unit_information(self) -> Tensor:
        precision = (-self.detached_values[..., 1]).exp()
        return torch.stack([precision, torch.full_like(precision, 0.5)], -1)

    def _compute_unit_score(self) -> Tensor:
        residual, precision = self.detached_values[..., 0], (-self.detached_values[..., 1]).exp()
        return torch.stack([residual * precision, (1 - residual.square() * precision) / 2], -1)

    def _compute_unit_kl(self, new_values: Tensor) -> Tensor:
        mean_change, log_ratio = (new_values - self.detached_values).split(1, -1)  # type: ignore[no-untyped-call]
        kl: Tensor = (log_ratio + (-log_ratio).expm1() + mean_change.square() * (-new_values[..., 1:]).exp()) / 2
        return kl
