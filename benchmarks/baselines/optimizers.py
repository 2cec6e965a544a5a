"""The baseline optimizers and their tuned settings, and the training loop that natgrad.torch shares with them."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from prodigyopt import Prodigy
from pytorch_optimizer import SOAP
from schedulefree import AdamWScheduleFree
from torch import Tensor, nn
from torch.optim import Optimizer
from torch_levenberg_marquardt.training import LevenbergMarquardtModule
from workloads.supervised import Split, Workload, iterate_batches

from baselines.builtin_optimizers import (
    WARMUP_FRACTION,
    compute_schedule_factor,
    create_adamw,
    create_muon,
    step_optimizers,
)
from natgrad.torch import NaturalGradient

StepFunction = Callable[[Tensor, Tensor, float], object]
"""Takes inputs, targets and a learning rate."""

DEFAULT_LEARNING_RATES = {"natgrad": 1.0, "schedule-free": 0.0025, "prodigy": 1.0}
"""The optimizers that run untuned, each at its package's default."""
# The number in Schedule-Free's README.
BATCH_NORM_BATCH_COUNT = 50


@dataclass(frozen=True)
class Config:
    optimizer: str
    learning_rate: float
    batch_size: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses OPTIMIZER:LEARNING_RATE:BATCH_SIZE."""
        optimizer, learning_rate, batch_size = text.split(":")
        return cls(optimizer, float(learning_rate), int(batch_size))


TUNED_CONFIGS = {
    "classify": [Config("adamw", 3e-3, 256), Config("muon", 1e-2, 1024), Config("soap", 1e-2, 1024)],
    "autoencode": [Config("adamw", 3e-3, 256), Config("muon", 1e-2, 256), Config("soap", 1e-2, 512)],
    "surrogate": [Config("adamw", 1e-2, 256), Config("soap", 1e-2, 1024), Config("lm", 1, 512)],
    "convolve": [Config("adamw", 6e-3, 128), Config("soap", 1e-2, 256)],
    "language": [Config("adamw", 3e-3, 16), Config("muon", 1e-2, 16), Config("soap", 1e-2, 32)],
}


def create_optimizers(name: str, model: nn.Module, loss: nn.Module | None) -> list[Optimizer]:
    match name:
        case "adamw":
            return create_adamw(model)
        case "muon":
            return create_muon(model)
        case "soap":
            return [SOAP(model.parameters())]
        case "schedule-free":
            optimizer = AdamWScheduleFree(model.parameters())
            optimizer.train()
            return [optimizer]
        case "prodigy":
            return [Prodigy(model.parameters())]
        case "natgrad":
            return [NaturalGradient(model, loss)]
    names = "adamw, muon, soap, schedule-free, prodigy or natgrad (or lm, in torch-training)"
    raise SystemExit(f"the optimizer must be {names}, got {name!r}")


def compute_learning_rate(name: str, peak: float, start: float, end: float) -> float:
    """The rate of the step from fraction `start` to `end` of a run.

    Schedule-Free AdamW and Prodigy follow their READMEs: only a warm-up, and cosine annealing.
    """
    match name:
        case "schedule-free":
            return peak * min(end / WARMUP_FRACTION, 1)
        case "prodigy":
            return peak * (1 + math.cos(math.pi * start)) / 2
    return peak * compute_schedule_factor(start, end)


@torch.no_grad()
def prepare_evaluation(
    model: nn.Module, optimizers: list[Optimizer], batches: Iterator[Split], run_forward: Callable[..., object]
) -> None:
    """Switches Schedule-Free AdamW to its averaged weights, and updates batch normalization's statistics for them."""
    if optimizers and isinstance(optimizers[0], AdamWScheduleFree):
        optimizers[0].eval()
        if any(hasattr(module, "running_mean") for module in model.modules()):
            for batch in itertools.islice(batches, BATCH_NORM_BATCH_COUNT):
                run_forward(*batch)


def create_step_function(model: nn.Module, loss: nn.Module, optimizers: list[Optimizer]) -> StepFunction:
    def run_step(inputs: Tensor, targets: Tensor, learning_rate: float) -> None:
        model.zero_grad()
        loss(model(inputs), targets).backward()
        step_optimizers(optimizers, learning_rate)

    return run_step


def create_levenberg_marquardt_step(model: nn.Module) -> StepFunction:
    """It supports only least squares, ignores the learning rate and needs float64."""
    solver = LevenbergMarquardtModule(model.double(), solve_method="cholesky")
    return lambda inputs, targets, _: solver.training_step(inputs.double(), targets.double())


def train_workload(workload: Workload, config: Config, seconds: float, seed: int = 0) -> tuple[float, int]:
    """Returns the held-out score and the step count. The budget of `seconds` excludes setup and scoring."""
    torch.manual_seed(seed)
    model, batches = workload.create_model(), iterate_batches(workload.train, config.batch_size)
    optimizers = [] if config.optimizer == "lm" else create_optimizers(config.optimizer, model, workload.loss)
    run_step = (
        create_step_function(model, workload.loss, optimizers) if optimizers else create_levenberg_marquardt_step(model)
    )
    step_count, start = 0, time.perf_counter()
    for inputs, targets in batches:
        progress = (time.perf_counter() - start) / seconds
        if progress >= 1:
            break
        run_step(inputs, targets, compute_learning_rate(config.optimizer, config.learning_rate, progress, progress))
        step_count += 1
    prepare_evaluation(model, optimizers, batches, lambda inputs, _: model(inputs))
    return workload.compute_score(model.float()), step_count
