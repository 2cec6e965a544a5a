"""Monitors `lr`: rejects a value that was chosen for AdamW, and detects a scheduler."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from natgrad.torch._settings import DEFAULTS

# A peak learning rate below this was chosen for AdamW.
_MIN_PEAK_LR: float = DEFAULTS["min_peak_lr"]
# A warm-up has ended when the learning rate has not increased for this many steps.
_WARMUP_PLATEAU_STEPS: int = DEFAULTS["warmup_plateau_step_count"]
_MAX_WARMUP_STEPS: int = DEFAULTS["max_warmup_step_count"]
_DECAY_STEPS: int = DEFAULTS["decay_step_count"]


def check_peak_lr(name: str, lr: float) -> None:
    if 0 < lr < _MIN_PEAK_LR:
        raise ValueError(
            f"{name} is {lr:g}, a value for AdamW that would nearly stop training. natgrad computes the step size, "
            f"and lr only multiplies it: omit it, or pass {name}=1 and let a scheduler warm up to that"
        )


@dataclass
class LearningRateMonitor:
    peak_lr: float = 0.0
    step_count: int = 0
    steps_since_peak: int = 0
    # Whether the learning rate has ever decreased, or a scheduler is attached.
    is_scheduled: bool = False
    unscheduled_step_count: int = 0

    @property
    def decay_factor(self) -> float:
        """Multiplies `lr` when there is no scheduler, because a constant step size never averages out batch noise."""
        return 1 / math.sqrt(1 + self.unscheduled_step_count / _DECAY_STEPS)

    @property
    def phase(self) -> tuple[bool, bool]:
        """Whether the latest `lr` was higher than all before it, and whether it is scheduled."""
        return self.steps_since_peak == 0, self.is_scheduled or self.steps_since_peak == 0

    def update(self, groups: Sequence[dict[str, Any]]) -> None:
        """Records one step's learning rates. Raises `ValueError` if their peak is too low."""
        lr = max(float(group["lr"]) for group in groups)
        self.steps_since_peak = 0 if lr > self.peak_lr else self.steps_since_peak + 1
        self.is_scheduled |= lr < self.peak_lr or "initial_lr" in groups[0]
        self.unscheduled_step_count += not self.is_scheduled and lr == self.peak_lr
        self.peak_lr, self.step_count = max(self.peak_lr, lr), self.step_count + 1
        if self.peak_lr >= _MIN_PEAK_LR:
            return
        # A schedule may start far below its peak, and some name that peak in advance.
        name = "max_lr" if "max_lr" in groups[0] else "initial_lr"
        scheduled_lr = max(float(group.get(name, 0)) for group in groups)
        if name == "max_lr":
            check_peak_lr(name, scheduled_lr)
        elif self.steps_since_peak >= _WARMUP_PLATEAU_STEPS or self.step_count >= _MAX_WARMUP_STEPS:
            check_peak_lr("lr", max(self.peak_lr, scheduled_lr))
