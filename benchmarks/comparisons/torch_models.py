"""natgrad.torch in the time of tuned AdamW, on ResNet-18, distilgpt2 and LoRA.

AdamW's learning rate is the best of three that are a factor of three apart. For each seed, natgrad's time budget is
AdamW's measured time, and its schedule follows the elapsed time. The figures are medians over the seeds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import harness
import torch
from torch import nn
from workloads.third_party_models import OptimizerFactory, Result, train_distilgpt2, train_resnet

from natgrad.torch import NaturalGradient


@dataclass
class Case:
    description: str
    train_model: Callable[[OptimizerFactory, harness.Budget], Result]
    adamw_step_count: int
    adamw_learning_rate: float

    def create_adamw(self, model: nn.Module) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(parameters, self.adamw_learning_rate, fused=True)


CASES = {
    "resnet": Case("torchvision's ResNet-18, batches of 64", train_resnet, 200, 1e-3),
    "distilgpt2": Case("distilgpt2 in the `Trainer`, batches of 4", train_distilgpt2, 60, 3e-4),
    "lora": Case("distilgpt2 with PEFT's LoRA", partial(train_distilgpt2, use_lora=True), 60, 1e-2),
}


def train_with_natgrad(case: Case, budget: harness.Budget) -> tuple[Result, str]:
    """Returns the result, and the size of the state as the last line of `summary()` gives it."""
    optimizers = []

    def create_optimizer(model: nn.Module) -> NaturalGradient:
        optimizers.append(NaturalGradient(model))
        return optimizers[0]

    result = case.train_model(create_optimizer, budget)
    return result, optimizers[0].summary().rpartition(": ")[2].strip()


def format_medians(results: list[Result]) -> list[str]:
    return [
        f"{median(result.step_count for result in results):.0f}",
        f"{median(result.loss for result in results):.3f}",
        f"{median(result.seconds for result in results):.0f}",
    ]


def compare_optimizers(case: Case, seed_count: int) -> None:
    step_count = harness.select_budget(case.adamw_step_count, 2)
    adamw_results, natgrad_results = [], []
    for seed in range(seed_count):
        torch.manual_seed(seed)
        adamw_results.append(case.train_model(case.create_adamw, harness.Budget(step_count)))
        torch.manual_seed(seed)
        result, state_size = train_with_natgrad(case, harness.Budget(step_count, adamw_results[-1].seconds))
        natgrad_results.append(result)
    cells = *format_medians(adamw_results), *format_medians(natgrad_results), state_size
    harness.print_row([case.description, f"{case.adamw_learning_rate:g}", *cells])


def main() -> None:
    parser = harness.create_parser(__doc__, CASES)
    parser.add_argument("--seeds", type=int, default=harness.select_budget(3, 1), help="the number of seeds")
    arguments = parser.parse_args()
    harness.print_header(
        "model", "AdamW: rate", "steps", "loss", "seconds", "natgrad: steps", "loss", "seconds", "state"
    )
    for name in arguments.only:
        with harness.skip_if_unavailable(name):
            compare_optimizers(CASES[name], arguments.seeds)


if __name__ == "__main__":
    main()
