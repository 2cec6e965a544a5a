"""Helpers for the PyTorch tests. The reference Jacobian and Gauss-Newton matrix share no code with natgrad."""

import copy
import itertools

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector

from natgrad.torch import NaturalGradient, fisher
from natgrad.torch._curvature.stepper import FisherStepper
from natgrad.torch._settings import Settings

assert_close = torch.testing.assert_close


def half_mse_loss(outputs, targets):
    return 0.5 * ((outputs - targets) ** 2).sum() / len(outputs)


def make_column(*values):
    return torch.tensor(values, dtype=torch.get_default_dtype())[:, None]


def build_scalar_linear(weight=1.0):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


class LambdaModule(nn.Module):
    """A module whose forward pass is `function(self, x)`, with `members` as its submodules and parameters."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def compute_jacobian(model, x):
    """Returns the outputs and their Jacobian in the trainable parameters, by one backward pass per output."""
    with sdpa_kernel(SDPBackend.MATH):
        model = copy.deepcopy(model)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        outputs = model(x)
    rows = (
        torch.autograd.grad(output, parameters, retain_graph=True, materialize_grads=True)
        for output in outputs.flatten()
    )
    return outputs.detach(), torch.stack(
        [torch.cat([gradient.to_dense().flatten() for gradient in row]) for row in rows]
    )


def compute_gauss_newton(model, loss_fn, x, y):
    outputs, jacobian = compute_jacobian(model, x)
    hessian = torch.autograd.functional.hessian(lambda values: loss_fn(values, y), outputs)
    return jacobian.T @ hessian.reshape(len(jacobian), -1) @ jacobian


def compute_dense_fisher(model, x, y, loss_fn=half_mse_loss, structure="dense", kind="exact", **options):
    return fisher(model, loss_fn, [(x, y)], structure, kind, **options).to_dense()


def build_fixed_optimizer(model, **options):
    """Builds an optimizer with the fixed rule, the exact Fisher and no damping, unless `options` override them."""
    return NaturalGradient(model, **{"rule": "fixed", "kind": "exact", "damping": 0.0, **options})


def build_stepper(model, allow_unknown_terms=False):
    """Builds a `FisherStepper` with automatic settings that records `model`."""
    stepper = FisherStepper(Settings("auto", "auto", "auto", None, None, None, None, None, 0))
    stepper.attach(model, None, allow_unknown_terms, lambda: list(model.parameters()))
    return stepper


def run_step(model, optimizer, x, y, loss_fn=half_mse_loss):
    model.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def run_steps(model, optimizer, x, y, step_count, loss_fn=half_mse_loss):
    return [run_step(model, optimizer, x, y, loss_fn) for _ in range(step_count)]


def list_state_tensors(optimizer):
    (run,) = next(entry["run"] for entry in optimizer.state_dict()["state"].values() if "run" in entry)
    return run["fisher"]["core"][1]


def copy_state_tensors(optimizer):
    """Returns copies of the momentum buffer of each block, followed by the curvature tensors."""
    return [None if tensor is None else tensor.clone() for tensor in list_state_tensors(optimizer)]


def flatten_gradients(model):
    return parameters_to_vector(parameter.grad for parameter in model.parameters())


def build_mlp(*widths, activation=nn.Tanh):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])
