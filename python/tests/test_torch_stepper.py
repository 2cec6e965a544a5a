"""Tests when `FisherStepper` selects sample space."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_tools import LambdaModule, build_mlp, build_stepper

from natgrad.torch import penalty


def run_backward_passes(*compute_losses):
    def run(model, x, y):
        for compute_loss in compute_losses:
            compute_loss(model, x, y).backward()

    return run


def compute_mse(model, x, y):
    return F.mse_loss(model(x), y)


def compute_unrecorded_mse(model, x, y):
    return F.mse_loss(model.forward(2 * x), y)


def add_to_mse(compute_term):
    return run_backward_passes(lambda model, x, y: compute_mse(model, x, y) + compute_term(model, x, y))


def run_backward_and_clip(model, x, y):
    compute_mse(model, x, y).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.05)


CASES = {
    "squared error": (True, run_backward_passes(compute_mse)),
    "accumulation": (True, run_backward_passes(compute_mse, compute_mse)),
    "clipping": (True, run_backward_and_clip),
    "weight penalty": (True, add_to_mse(lambda model, *_: sum(0.1 * (w - 1).abs().sum() for w in model.parameters()))),
    "orthogonality": (True, add_to_mse(lambda model, *_: ((w := model[0].weight).T @ w - torch.eye(2)).norm())),
    "marked penalty": (True, add_to_mse(lambda model, x, _: penalty(model(x).abs().mean()))),
    "input with a graph": (
        True,
        run_backward_passes(lambda model, x, y: compute_mse(model, 2 * x.requires_grad_(), y)),
    ),
    "no backward pass": (False, run_backward_passes()),
    "unrecorded call": (False, run_backward_passes(compute_unrecorded_mse)),
    "unrecorded pass first": (False, run_backward_passes(compute_unrecorded_mse, compute_mse)),
    "unrecorded pass last": (False, run_backward_passes(compute_mse, compute_unrecorded_mse)),
    "unrecorded term": (False, add_to_mse(compute_unrecorded_mse)),
    "unrecorded elementwise term": (False, add_to_mse(lambda model, x, y: F.mse_loss(model[2].bias * x[:, :1], y))),
    "unrecorded outputs": (False, run_backward_passes(lambda model, x, y: F.mse_loss(model(x) + model.forward(x), y))),
    "unknown term": (False, add_to_mse(lambda model, x, y: F.l1_loss(model(x), y))),
    "unknown term in a later pass": (False, run_backward_passes(compute_mse, lambda model, x, _: model(x).abs().sum())),
    "other likelihood": (False, run_backward_passes(lambda model, x, _: -F.logsigmoid(model(x)).mean())),
    "many rows": (
        False,
        run_backward_passes(lambda model, x, y: compute_mse(model, x.repeat(200, 1), y.repeat(200, 1))),
    ),
}


@pytest.mark.parametrize("allow_unknown_terms", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_sample_space_needs_a_small_and_fully_recorded_squared_error(name, allow_unknown_terms):
    torch.manual_seed(0)
    (expected, run_backward), model = CASES[name], build_mlp(2, 3, 1)
    stepper, parameters = build_stepper(model, allow_unknown_terms), list(model.parameters())
    run_backward(model, torch.randn(8, 2), torch.randn(8, 1))
    assert stepper.is_small_least_squares(parameters) is expected
    if expected:
        assert stepper.step(parameters, [{"params": parameters, "lr": 1, "weight_decay": 0}]).outcome == "taken"
        assert "sample-space" in stepper.summarize(model, parameters)
    stepper.close()
    assert not model._forward_hooks and not model._forward_pre_hooks
    assert type(model(torch.randn(8, 2))) is torch.Tensor


def test_a_model_that_cannot_be_replayed_does_not_get_sample_space():
    scales = [1.0]
    model = LambdaModule(lambda self, x: scales.pop() * self.layer(x), layer=nn.Linear(2, 1))
    stepper = build_stepper(model)
    compute_mse(model, torch.randn(8, 2), torch.randn(8, 1)).backward()
    assert not stepper.is_small_least_squares(list(model.parameters()))


def test_the_selection_rejects_targets_that_would_broadcast():
    stepper = build_stepper(model := nn.Linear(2, 1))
    (model(torch.randn(8, 2)) - torch.randn(8)).square().mean().backward()
    with pytest.raises(ValueError, match="broadcast"):
        stepper.is_small_least_squares(list(model.parameters()))
