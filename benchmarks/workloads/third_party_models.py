"""Training runs of torchvision's ResNet-18 and Hugging Face's distilgpt2, with any optimizer."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import harness
import peft
import torch
import torchvision
import transformers
from torch import Tensor, nn

from workloads.external_data import read_shakespeare
from workloads.supervised import iterate_batches, load_fashion_mnist

TEST_IMAGE_COUNT = harness.select_budget(4000, 64)
GPT2_NAME = "distilbert/distilgpt2"
OptimizerFactory = Callable[[nn.Module], torch.optim.Optimizer]


@dataclass
class Result:
    loss: float
    """On held-out data."""
    seconds: float
    step_count: int


class BudgetSchedule:
    """Sets each step's learning rate from the used fraction of a budget: a linear warm-up, then a linear decay."""

    def __init__(self, optimizer: torch.optim.Optimizer, budget: harness.Budget, warmup_fraction: float) -> None:
        self.group, self.warmup_fraction = optimizer.param_groups[0], warmup_fraction
        self.peak, self.steps = self.group["lr"], budget.iterate_steps()
        self.step_count, self.start_time, self.seconds = 0, 0.0, 0.0

    def start_step(self) -> bool:
        """Returns False once the budget is used. The first call starts the clock."""
        self.start_time = self.start_time or time.perf_counter()
        self.seconds = time.perf_counter() - self.start_time
        if (fractions := next(self.steps, None)) is None:
            return False
        start, end = fractions
        warmup_factor = end / self.warmup_fraction if end < self.warmup_fraction else 1
        self.group["lr"] = self.peak * min(warmup_factor, (1 - start) / (1 - self.warmup_fraction))
        self.step_count += 1
        return True


class BudgetCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Lets a BudgetSchedule set the Trainer's learning rate and end its run."""

    def __init__(self, schedule: BudgetSchedule) -> None:
        self.schedule = schedule

    def on_step_end(self, arguments: object, state: object, control: Any, **_: object) -> None:
        control.should_training_stop = not self.schedule.start_step()

    on_train_begin = on_step_end


def train_resnet(create_optimizer: OptimizerFactory, budget: harness.Budget) -> Result:
    """From scratch, on Fashion-MNIST in batches of 64."""
    (x, y), (test_x, test_y) = (load_fashion_mnist(split) for split in ("train", "t10k"))
    x, test_x = (images.view(-1, 1, 28, 28).expand(-1, 3, -1, -1) for images in (x, test_x[:TEST_IMAGE_COUNT]))
    model, batches = torchvision.models.resnet18(num_classes=10), iterate_batches((x, y), 64)
    schedule = BudgetSchedule(optimizer := create_optimizer(model), budget, warmup_fraction=0.05)
    while schedule.start_step():
        images, labels = next(batches)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model.eval()(test_x), test_y[:TEST_IMAGE_COUNT])
    return Result(float(loss), schedule.seconds, schedule.step_count)


@cache
def tokenize_shakespeare() -> Tensor:
    """Rows of 64 tokens, in an order that is the same for every seed."""
    text = read_shakespeare()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(GPT2_NAME)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, 64, 64)
    return tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]


def train_distilgpt2(create_optimizer: OptimizerFactory, budget: harness.Budget, use_lora: bool = False) -> Result:
    """Fine-tuned on Shakespeare by the Trainer, with its clipping and a linear decay, in batches of 4 by 64 tokens."""
    rows = [{"input_ids": row, "labels": row} for row in tokenize_shakespeare()]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2_NAME, dtype=torch.float32)
    if use_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    with tempfile.TemporaryDirectory() as output_directory:
        logging_options: dict[str, Any] = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            output_directory,
            lr_scheduler_type="constant",
            per_device_train_batch_size=4,
            dataloader_pin_memory=False,
            seed=torch.initial_seed(),
            **logging_options,
        )
        schedule = BudgetSchedule(optimizer := create_optimizer(model), budget, warmup_fraction=0)
        trainer: Any = transformers.Trainer(
            model,
            arguments,
            train_dataset=rows[48:],
            optimizers=(optimizer, None),
            callbacks=[BudgetCallback(schedule)],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        loss = trainer.evaluate(rows[: harness.select_budget(48, 4)])["eval_loss"]
    return Result(loss, schedule.seconds, schedule.step_count)
