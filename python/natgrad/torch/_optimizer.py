"""The optimizer as PyTorch sees it: its arguments, its groups, and the choice between whitening and a Fisher."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from natgrad import _native
from natgrad.torch._curvature.stepper import FisherStepper
from natgrad.torch._learning_rate import LearningRateMonitor, check_peak_lr
from natgrad.torch._losses.matching import UnknownLossError
from natgrad.torch._settings import DEFAULTS, Settings, normalize_name
from natgrad.torch._state import SavedState, encode_state
from natgrad.torch._step import Step
from natgrad.torch._whitening.sharding import gather_full_tensor
from natgrad.torch._whitening.stepper import WhiteningStepper
from natgrad.torch._whitening.summary import summarize

_NO_STEP = Step("none", 0.0, 0, 0.0)


class NaturalGradient(torch.optim.Optimizer):
    """Trains any model on any loss, with nothing to tune. The training loop stays as it is.

    By default it takes Kronecker whitening steps, which need only `.grad`. A small least-squares problem gets the exact
    natural gradient instead. The arguments `kind`, `rule`, `damping` and `kl_limit` refer to a Fisher, and select one.

    Args:
        model: The module that the loop trains. It may be compiled, wrapped in DistributedDataParallel, or sharded.
        loss_fn: The loss module. Only a Fisher needs it, and only if it contains a custom autograd Function.
        params: The parameters to train, or groups of them with their own `lr` and `weight_decay`. By default, all.
        lr: Multiplies the automatic step, and obeys schedulers. With the fixed and online rules, it is the rate.
        weight_decay: Shrinks the weights as it does in AdamW at a rate of 0.001.
        structure: "auto", "whitening", or that of a Fisher: "kfac", "ekfac", "diagonal", "block", "dense",
            "sample-space", "matrix-free" or "identity".
        kind: "exact", "sampled" or "empirical". "auto" is exact where that is cheap, and else sampled.
        rule: "auto", "fixed", "levenberg-marquardt", "trust-region" or "online". The automatic rule works in nats for
            each predicted variable. The others take the loss as it is reduced, and no momentum unless it is given.
        damping: What is added to the Fisher's diagonal.
        kl_limit: The largest KL divergence of a step.
        momentum: The decay of momentum.
        refresh_every: The steps between factorizations, or between updates of the eigenbases.
        memory: The megabytes that the state may take.
        unknown_terms: With a Fisher, "penalty" lets a term that is no likelihood add its gradient without curvature.
        seed: Seeds the sampled Fisher and stochastic rounding.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Tensor] | None = None,
        *,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        lr: float = 1.0,
        weight_decay: float = 0.0,
        structure: str = "auto",
        kind: str = "auto",
        rule: str = "auto",
        damping: float | None = None,
        kl_limit: float | None = None,
        momentum: float | None = None,
        refresh_every: int | None = None,
        memory: float | None = None,
        unknown_terms: Literal["error", "penalty"] = "error",
        seed: int = 0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("give the model itself, as in NaturalGradient(model), and any groups as params=[...]")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn is {loss_fn!r}: give the loss module or nothing. There is no rate to give")
        if refresh_every is not None and refresh_every < 1:
            raise ValueError(f"refresh_every is {refresh_every}: give 1 or more")
        if unknown_terms not in ("error", "penalty"):
            raise ValueError(f"unknown_terms is {unknown_terms!r}: give 'error' or 'penalty'")
        structure, kind, rule = map(normalize_name, (structure, kind, rule))
        settings = Settings(structure, kind, rule, damping, kl_limit, momentum, refresh_every, memory, seed)
        _native.TensorOptimizer.check_settings(settings)
        if structure == "whitening" and (names := settings.list_fisher_arguments()):
            raise ValueError(f"structure is 'whitening', which takes no {names[0]}: omit one of the two")
        self._parameters: list[Tensor] = []
        # OneCycleLR refuses an optimizer without betas. They are never read.
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": (0.0, 0.0)}
        super().__init__(model.parameters() if params is None else params, defaults)
        if settings.is_automatic:
            check_peak_lr("lr", max(float(group["lr"]) for group in self.param_groups))
        self._initialize(model, loss_fn, unknown_terms == "penalty", settings)
        is_small = (
            sum(x.numel() for x in model.parameters() if not is_lazy(x)) <= DEFAULTS["max_sample_space_parameter_count"]
        )
        self._select_steppers(
            not settings.allows_whitening or (structure == "auto" and is_small), settings.allows_whitening
        )

    def _initialize(
        self, model: nn.Module, loss_fn: Callable[..., Tensor] | None, allow_unknown_terms: bool, settings: Settings
    ) -> None:
        self._model, self._loss_fn, self._allow_unknown_terms = model, loss_fn, allow_unknown_terms
        self._settings, self._lr_monitor, self._last_step = settings, LearningRateMonitor(), _NO_STEP
        # Both exist until the first loss has shown which of them suits it.
        self._fisher: FisherStepper | None = None
        self._whitening: WhiteningStepper | None = None

    def _select_steppers(self, has_fisher: bool, has_whitening: bool) -> None:
        """Creates the steppers that are missing, and removes the others with their hooks."""
        if has_fisher and self._fisher is None:
            # Capturing `self` would be a reference cycle, and deleting the optimizer would not remove the hooks.
            self._fisher, parameters = FisherStepper(self._settings), self._parameters
            self._fisher.attach(self._model, self._loss_fn, self._allow_unknown_terms, lambda: parameters)
        elif not has_fisher and self._fisher is not None:
            self._fisher.close()
            self._fisher = None
        if has_whitening and self._whitening is None:
            self._whitening = WhiteningStepper(self._model, self._settings)
        elif not has_whitening and self._whitening is not None:
            self._whitening.close()
            self._whitening = None

    def close(self) -> None:
        """Removes the optimizer's hooks from the model, as deleting it does."""
        for stepper in (self._fisher, self._whitening):
            if stepper is not None:
                stepper.close()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for name in ("lr", "weight_decay"):
            if not 0 <= self.param_groups[-1][name] < math.inf:
                raise ValueError(f"{name} is {self.param_groups.pop()[name]}: give a finite number, 0 or more")
        self._list_parameters()

    def _list_parameters(self) -> list[Tensor]:
        self._parameters[:] = [parameter for group in self.param_groups for parameter in group["params"]]
        return self._parameters

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._fisher is not None:
            self._fisher.zero_grad()

    @property
    def last_step(self) -> Step:
        """The result of the latest step. Reading it waits for that step, if it is running on a device."""
        self._finish_step()
        return self._last_step

    def _finish_step(self) -> None:
        if self._whitening is not None:
            self._record_result(self._whitening.finish_step())

    def _record_result(self, result: Step | None) -> None:
        if result is not None:
            self._last_step = result
            if result.outcome == "not-finite":
                message = "a batch had no targets, or a loss or gradient that was not finite, so its step was skipped"
                warnings.warn(f"{message}: look for NaN or huge values in the data", RuntimeWarning, stacklevel=5)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Takes one step. A batch that is not finite changes no parameter, and gives a warning."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._finish_step()
        if self._has_gradients(self._list_parameters()):
            if self._settings.is_automatic:
                self._lr_monitor.update(self.param_groups)
            self._record_result(self._take_step(self._parameters))
        elif self._fisher is not None:
            self._fisher.zero_grad()
        return loss

    def _has_gradients(self, parameters: list[Tensor]) -> bool:
        """`torch.distributed.checkpoint` initializes an optimizer by a step with zero gradients at an `lr` of 0."""
        gradients = (parameter.grad for parameter in parameters if parameter.grad is not None and parameter.numel())
        if not self.state and not any(group["lr"] for group in self.param_groups):
            return any(gather_full_tensor(gradient).to_dense().any() for gradient in gradients)
        return next(gradients, None) is not None

    def _take_step(self, parameters: list[Tensor]) -> Step | None:
        if self._fisher is not None and self._whitening is not None:
            is_least_squares = self._fisher.is_small_least_squares(parameters)
            self._select_steppers(is_least_squares, not is_least_squares)
        if self._fisher is not None and self._settings.allows_whitening and not self._fisher.has_recorded_passes:
            self._select_steppers(False, True)
        if self._fisher is not None:
            try:
                return self._fisher.step(parameters, self.param_groups, self._lr_monitor.decay_factor)
            except UnknownLossError:
                if not self._settings.allows_whitening:
                    raise
                self._select_steppers(False, True)
        assert self._whitening is not None
        revision = self._whitening.revision
        result = self._whitening.step(parameters, self.param_groups, self._lr_monitor.phase)
        if self._whitening.revision != revision:
            self._publish_state()
        return result

    def _publish_state(self) -> None:
        self.state.clear()
        if self._whitening is not None:
            states = self._whitening.get_block_states()
            self.state.update({self._parameters[index]: tensors for index, tensors in states.items()})

    def summary(self) -> str:
        """Returns a table of each parameter's preconditioner and its memory."""
        self._finish_step()
        if self._whitening is not None and self._whitening.blocks:
            return summarize(self._whitening, self._model, self._parameters)
        if self._whitening is None and self._fisher is not None:
            return self._fisher.summarize(self._model, self._parameters)
        return "The optimizer is set up by its first step. Call summary() after that."

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch. It holds all that the run depends on, the settings included."""
        self._finish_step()
        fisher_state = self._fisher.state if self._fisher else None
        state = encode_state(self._list_parameters(), self._settings, self._lr_monitor, fisher_state, self._whitening)
        return super().state_dict() | {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over a saved state, with its settings."""
        self._finish_step()
        saved = SavedState.parse(state_dict, self._list_parameters())
        fisher_state = saved.decode_fisher()
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        self._settings, self._lr_monitor = saved.settings, saved.decode_lr_monitor()
        self._select_steppers(fisher_state is not None, saved.has_whitening)
        if self._fisher is not None and fisher_state is not None:
            self._fisher.state = fisher_state
        if self._whitening is not None:
            saved.restore_whitening(self._whitening)
        self._publish_state()

    def __getstate__(self) -> dict[str, Any]:
        attachment = (self._model, self._loss_fn, self._allow_unknown_terms)
        return super().__getstate__() | {"state": defaultdict(dict), "natgrad": (attachment, self.state_dict())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch's `load_state_dict` calls this too, without the key "natgrad"."""
        pickled = state.pop("natgrad", None)
        super().__setstate__(state)
        if pickled is not None:
            (model, loss_fn, allow_unknown_terms), state_dict = pickled
            self._parameters = []
            settings = SavedState.parse(state_dict, self._list_parameters()).settings
            self._initialize(model, loss_fn, allow_unknown_terms, settings)
            self.load_state_dict(state_dict)
