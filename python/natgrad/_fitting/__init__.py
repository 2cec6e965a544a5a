"""Functions, formulas and GLMs, with standard errors."""

from natgrad._fitting.calls import fit, glm
from natgrad._fitting.results import ConvergenceWarning, Fit, FittedModel

__all__ = ["ConvergenceWarning", "Fit", "FittedModel", "fit", "glm"]
