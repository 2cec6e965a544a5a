"""Natural gradient for any PyTorch model: an optimizer, and the Fisher information.

>>> import torch
>>> model = torch.nn.Linear(2, 1)
>>> optimizer = NaturalGradient(model)
>>> torch.nn.functional.mse_loss(model(torch.eye(2)), torch.ones(2, 1)).backward()
>>> optimizer.step()
>>> optimizer.last_step.outcome
'taken'
"""

from natgrad.torch._fisher import Fisher, Posterior, fisher
from natgrad.torch._losses.matching import UnknownLossError, penalty
from natgrad.torch._optimizer import NaturalGradient
from natgrad.torch._step import Step

__all__ = ["Fisher", "NaturalGradient", "Posterior", "Step", "UnknownLossError", "fisher", "penalty"]
