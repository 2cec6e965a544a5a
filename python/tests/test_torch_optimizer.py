"""Tests `NaturalGradient` in typical PyTorch training loops."""

import copy
import doctest
import itertools
import math
import random
import runpy
import weakref

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from test_torch_fisher import MODELS, build_problem
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch_tools import (
    LambdaModule,
    assert_close,
    build_fixed_optimizer,
    build_mlp,
    compute_gauss_newton,
    copy_state_tensors,
    flatten_gradients,
    flatten_parameters,
    half_mse_loss,
    list_state_tensors,
    run_step,
    run_steps,
)

import natgrad.torch
from natgrad.torch import NaturalGradient, UnknownLossError, penalty

STRUCTURES = ["kfac", "ekfac", "diagonal", "block", "dense", "sample-space", "matrix-free", "identity"]
RULES = ["auto", "fixed", "levenberg-marquardt", "trust-region", "online"]


@pytest.fixture
def classification_problem():
    torch.manual_seed(0)
    x = torch.randn(128, 4)
    return build_mlp(4, 16, 3), x, (x[:, 0] * x[:, 1] > 0).long() + (x[:, 2] > 1)


def test_the_package_doctest_passes():
    assert doctest.testmod(natgrad.torch) == (0, 6)


@pytest.mark.parametrize("structure", ["dense", "sample-space", "matrix-free"])
def test_a_fixed_step_is_the_damped_gauss_newton_step(float64_default, structure):
    model, x, y = build_mlp(3, 4, 3), torch.randn(6, 3), torch.randint(3, (6,))
    damped, before = compute_gauss_newton(model, F.cross_entropy, x, y) + 0.1 * torch.eye(31), flatten_parameters(model)
    run_step(model, build_fixed_optimizer(model, structure=structure, damping=0.1, lr=0.5), x, y, F.cross_entropy)
    assert_close(flatten_parameters(model), before - 0.5 * torch.linalg.solve(damped, flatten_gradients(model)))


@pytest.mark.parametrize("structure, rule", list(itertools.product(STRUCTURES, RULES)))
def test_every_structure_reduces_the_loss_with_every_rule(classification_problem, structure, rule):
    model, x, y = classification_problem
    options = {"lr": 0.3, "damping": 0.1} if rule in ("fixed", "online") else {}
    losses = run_steps(
        model, NaturalGradient(model, structure=structure, rule=rule, **options), x, y, 5, F.cross_entropy
    )
    assert losses[-1] < losses[0] - 0.01


def test_the_trust_region_bounds_the_true_kl(classification_problem):
    model, x, y = classification_problem
    optimizer = NaturalGradient(model, rule="trust-region", kl_limit=0.02)
    for _ in range(5):
        before = model(x).detach().log_softmax(1)
        run_step(model, optimizer, x, y, F.cross_entropy)
        kl = F.kl_div(model(x).log_softmax(1), before, reduction="batchmean", log_target=True).item()
        assert 0 < kl <= 0.02 and optimizer.last_step.kl == pytest.approx(kl, abs=1e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("structure", ["auto", "kfac"])
def test_every_layer_type_trains(name, structure):
    torch.manual_seed(0)
    model, x, _ = build_problem(name, 16)
    y = MODELS[name][0]()(x).detach() + 0.1
    losses = run_steps(model, NaturalGradient(model, structure=structure), x, y, 40, F.mse_loss)
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize("scale, max_norm", [(128, None), (1e-3, None), (128, 1.0)])
def test_steps_are_invariant_to_loss_scale_and_gradient_clipping(classification_problem, scale, max_norm):
    initial_model, x, y = classification_problem
    runs = []
    for run_scale, run_max_norm in [(1, None), (scale, max_norm)]:
        optimizer = NaturalGradient(model := copy.deepcopy(initial_model).double(), structure="kfac")
        for _ in range(12):
            optimizer.zero_grad()
            (run_scale * F.cross_entropy(model(x.double()), y)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), run_max_norm or math.inf)
            optimizer.step()
        runs.append(flatten_parameters(model))
    assert_close(*runs, atol=1e-5, rtol=0)


def test_sparse_gradients_give_the_steps_of_dense_ones(float64_default):
    runs, tokens = [], torch.randint(50, (32,))
    for is_sparse in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50, 4, sparse=is_sparse), nn.Linear(4, 3))
        optimizer = NaturalGradient(model, structure="kfac")
        for _ in range(5):
            model.zero_grad(set_to_none=False)
            F.cross_entropy(model(tokens), tokens % 3).backward()
            for parameter in model.parameters():
                parameter.grad.mul_(0.3)
            optimizer.step()
        runs.append(flatten_parameters(model))
    assert_close(*runs)


def test_adamw_scale_learning_rates_are_rejected(classification_problem):
    model, x, y = classification_problem
    with pytest.raises(ValueError, match="lr=1"):
        NaturalGradient(model, lr=1e-3)
    lr_scheduler.OneCycleLR(optimizer := NaturalGradient(model), 3e-3, 100)
    with pytest.raises(ValueError, match="max_lr=1"):
        run_step(model, optimizer, x, y, F.cross_entropy)
    optimizer = NaturalGradient(model)
    optimizer.param_groups[0]["lr"] = 3e-4
    with pytest.raises(ValueError, match="lr=1"):
        run_steps(model, optimizer, x, y, 20, F.cross_entropy)


@pytest.mark.parametrize(
    "build_scheduler",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step_index: min(1, (step_index / 30) ** 4)),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 60),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 60),
    ],
)
def test_training_converges_with_a_learning_rate_scheduler(classification_problem, build_scheduler):
    model, x, y = classification_problem
    scheduler = build_scheduler(optimizer := NaturalGradient(model, structure="kfac"))
    for _ in range(60):
        loss = run_step(model, optimizer, x, y, F.cross_entropy)
        scheduler.step()
    assert loss < 0.2


def test_parameter_groups_apply_lr_and_adamw_weight_decay(classification_problem):
    model, x, y = classification_problem
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters(), "weight_decay": 0.01}]
    optimizer, reference = NaturalGradient(model, params=groups, structure="sample-space"), copy.deepcopy(model)
    adamw = torch.optim.AdamW(reference[2].parameters(), weight_decay=0.01)
    for run_model, run_optimizer in [(model, optimizer), (reference, adamw)]:
        run_steps(run_model, run_optimizer, x, y, 20, lambda outputs, _: F.mse_loss(outputs, outputs.detach()))
    assert_close(flatten_parameters(model), flatten_parameters(reference), atol=1e-6, rtol=0)
    run_step(model, optimizer, x, y, F.cross_entropy)
    assert torch.equal(model[0].weight, reference[0].weight) and (model[2].weight - reference[2].weight).norm() > 1e-3


def test_an_unknown_loss_term_is_rejected_and_a_penalty_is_accepted(classification_problem):
    model, x, y = classification_problem
    optimizer = NaturalGradient(model, structure="kfac")
    with pytest.raises(UnknownLossError, match=r"Huber.*penalty"):
        run_step(model, optimizer, x, y, lambda z, y: F.cross_entropy(z, y) + F.huber_loss(z, 0 * z.detach()))

    def regularized_loss(z, y):
        return F.cross_entropy(z, y) + penalty(0.01 * z.abs().mean()) + 0.1 * (model[0].weight[0] - 5).square().sum()

    assert run_steps(model, optimizer, x, y, 60, regularized_loss)[-1] < 1


def test_a_physics_informed_network_converges_in_sample_space(float64_default):
    def compute_loss():
        (first_derivative,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (second_derivative,) = torch.autograd.grad(first_derivative.sum(), x, create_graph=True)
        return (second_derivative + torch.sin(3 * x) * 9).square().mean() + F.mse_loss(
            model(boundary), torch.sin(3 * boundary)
        )

    model, x, boundary = (
        build_mlp(1, 16, 16, 1),
        torch.linspace(-1, 1, 64, requires_grad=True)[:, None],
        torch.tensor([[-1.0], [1]]),
    )
    optimizer = NaturalGradient(model)
    for _ in range(150):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
    assert "sample-space" in optimizer.summary() and (model(x) - torch.sin(3 * x)).abs().max() < 1e-3


def test_a_gan_trains_with_a_closure_and_two_optimizers():
    torch.manual_seed(0)
    generator, discriminator = (
        nn.Linear(1, 1),
        nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8).eval(), nn.Tanh(), nn.Linear(8, 1)),
    )
    generator_optimizer = NaturalGradient(generator, lr=0.5, structure="kfac")
    discriminator_optimizer = NaturalGradient(discriminator, structure="kfac")

    def closure():
        generator.zero_grad()
        (loss := F.binary_cross_entropy_with_logits(discriminator(fake), ones)).backward()
        closure_losses.append(loss)
        return loss

    closure_losses = []
    for step_count in range(1, 61):
        fake, ones = generator(torch.randn(64, 1)), torch.ones(64, 1)
        samples = torch.cat([fake.detach(), 3 + torch.randn(64, 1)])
        run_step(
            discriminator,
            discriminator_optimizer,
            samples,
            torch.cat([0 * ones, ones]),
            F.binary_cross_entropy_with_logits,
        )
        assert generator_optimizer.step(closure) is closure_losses[-1] and len(closure_losses) == step_count
    assert 1.5 < generator.bias.item() < 4.5


def test_a_retained_loss_does_not_retain_its_batch(classification_problem):
    model, x, y = classification_problem
    optimizer, labels = NaturalGradient(model, structure="kfac"), y.clone()
    reference, loss = weakref.ref(labels), F.cross_entropy(outputs := model(x), labels)
    assert f"{loss:.1f}" == f"{loss.item():.1f}" and repr(outputs).startswith("tensor(")
    total = 1 + loss
    loss.backward(), optimizer.step()
    del labels
    assert reference() is None and type(loss) is type(outputs) is torch.Tensor and total > 1


@pytest.mark.parametrize("optimizer_target", ["compiled", "uncompiled"])
@pytest.mark.parametrize("has_loss", [False, True])
def test_a_compiled_model_gives_the_steps_of_the_eager_model(classification_problem, optimizer_target, has_loss):
    torch.compiler.reset()
    initial_model, x, y = classification_problem
    initial_model = (
        LambdaModule(lambda self, x: F.cross_entropy(self.net(x), y), net=initial_model) if has_loss else initial_model
    )
    loss_fn = (lambda loss, _: loss / 2) if has_loss else F.cross_entropy
    eager, model = copy.deepcopy(initial_model), copy.deepcopy(initial_model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=optimizer_target == "compiled")
    run_steps(eager, NaturalGradient(eager, structure="kfac"), x, y, 10, loss_fn)
    optimizer = NaturalGradient(compiled if optimizer_target == "compiled" else model, structure="kfac")
    run_steps(compiled, optimizer, x, y, 10, loss_fn)
    assert_close(flatten_parameters(model), flatten_parameters(eager), atol=1e-2, rtol=0)


def test_bfloat16_weights_train_on_small_batches_with_float32_state(classification_problem):
    model, x, y = classification_problem
    model, x = model.bfloat16(), x.bfloat16()
    optimizer = NaturalGradient(model, structure="kfac")
    for rows in torch.cat([torch.randperm(128) for _ in range(15)]).split(4):
        run_step(model, optimizer, x[rows], y[rows], F.cross_entropy)
    assert F.cross_entropy(model(x), y) < 0.4 and all(
        tensor.dtype == torch.float32 for tensor in copy_state_tensors(optimizer)
    )


def build_language_model():
    model = nn.Sequential(nn.Embedding(50_000, 24, sparse=False), nn.LayerNorm(24), nn.Linear(24, 50_000))
    model[2].weight = model[0].weight
    return model, torch.arange(8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "build_model",
    [
        build_language_model,
        lambda: (build_mlp(700, 700, 700, 700), torch.randn(8, 700)),
        lambda: (nn.Sequential(*(build_mlp(4000, 8, 4000) for _ in range(16))), torch.randn(8, 4000)),
    ],
)
def test_the_state_is_at_most_five_times_the_parameters(build_model, dtype):
    model, x = build_model()
    optimizer = NaturalGradient(model.to(dtype), structure="kfac")
    losses = run_steps(
        model, optimizer, x.to(dtype) if x.is_floating_point() else x, torch.arange(8), 3, F.cross_entropy
    )
    assert (
        sum(tensor.untyped_storage().nbytes() for tensor in list_state_tensors(optimizer))
        <= 5 * flatten_parameters(model).nbytes
    )
    assert losses[-1] < losses[0] and " diagonal x 8 diagonal" not in optimizer.summary()


def test_tiles_solve_with_the_diagonal_blocks_of_a_factor(float64_default):
    model, x, y = nn.Linear(6, 1, bias=False), torch.randn(20, 6), torch.randn(20, 1)
    before, input_factor = flatten_parameters(model), x.T @ x / 20
    run_step(model, optimizer := build_fixed_optimizer(model, memory=(6 + 2 * 19) * 8e-6 + 1e-6), x, y)
    assert "6 in 2 blocks" in optimizer.summary()
    tiled = torch.block_diag(input_factor[:3, :3], input_factor[3:, 3:])
    assert_close(flatten_parameters(model), before - torch.linalg.solve(tiled, flatten_gradients(model)))


@pytest.mark.parametrize("batch_size, seed", [(4, 2), (4, 3), (1, 2)])
def test_training_is_stable_on_tiny_batches(batch_size, seed):
    torch.manual_seed(seed)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    model, x = build_mlp(64, 32, 10, activation=nn.ReLU), x.float() / 16
    optimizer = NaturalGradient(model, structure="kfac")
    for rows in torch.randint(len(x), (700, batch_size)):
        run_step(model, optimizer, x[rows], y[rows], F.cross_entropy)
    assert F.cross_entropy(model(x), y) < 0.7


@pytest.mark.parametrize("structure", ["auto", "kfac"])
def test_training_converges_on_large_scale_targets(structure):
    torch.manual_seed(0)
    model, x = nn.Linear(8, 1), torch.randn(64, 8)
    assert (
        run_steps(model, NaturalGradient(model, structure=structure), x, 100 * x[:, :1] + 500, 150, F.mse_loss)[-1] < 1
    )


@pytest.mark.parametrize("sample_noise", [random.gauss, np.random.normal])
def test_training_converges_with_randomness_outside_the_default_generator(classification_problem, sample_noise):
    def forward(self, x):
        return self.net(x + 0.05 * (torch.randn(x.shape, generator=self.noise) + sample_noise()))

    net, x, y = classification_problem
    model = LambdaModule(forward, net=net, noise=torch.Generator())
    assert run_steps(model, NaturalGradient(model, structure="kfac"), x, y, 60, F.cross_entropy)[-1] < 0.5


def test_an_auxiliary_loss_inside_the_model_trains_as_a_penalty(classification_problem):
    net, x, y = classification_problem
    model = LambdaModule(lambda self, x: F.cross_entropy(z := self.net(x), y) + 0.01 * z.softmax(1).std(), net=net)
    optimizer = NaturalGradient(model, structure="kfac", unknown_terms="penalty")
    assert run_steps(model, optimizer, x, y, 60, lambda loss, _: loss)[-1] < 0.3


def test_two_heads_with_separate_backward_passes_both_get_kronecker_factors(classification_problem):
    _, x, y = classification_problem
    model = LambdaModule(lambda self, x: (self.first(x), self.second(x)), first=nn.Linear(4, 3), second=nn.Linear(4, 3))
    optimizer = NaturalGradient(model, structure="kfac")
    for outputs in model(x):
        F.cross_entropy(outputs, y).backward()
    optimizer.step()
    assert optimizer.summary().count("Kronecker") == 2


def test_the_examples_give_their_documented_results(repository_root):
    def run_example(name):
        return runpy.run_path(repository_root / f"python/examples/{name}.py")

    assert run_example("textbook_step")["difference"] < 1e-7
    assert (deviations := run_example("laplace")["deviations"])[4.0] > 5 * deviations[0.0]
    accuracies = run_example("consolidation")["accuracies"]
    assert min(accuracies["consolidated"]) > min(accuracies["plain"]) + 0.1


def test_invalid_usage_raises_descriptive_errors(classification_problem):
    model, x, y = classification_problem
    for call, error, message in [
        (lambda: NaturalGradient(model.parameters()), TypeError, "model itself"),
        (lambda: NaturalGradient(model, 1e-3), TypeError, "no rate"),
        (lambda: NaturalGradient(model, structure="kfak"), ValueError, "choose from"),
        (lambda: NaturalGradient(model, damping=-1), ValueError, "damping is -1"),
        (lambda: NaturalGradient(model, weight_decay=-1), ValueError, "weight_decay is -1"),
        (
            lambda: run_step(model, NaturalGradient(model, structure="kfac", memory=1e-4), x, y, F.cross_entropy),
            MemoryError,
            "at least",
        ),
        (
            lambda: NaturalGradient(model).load_state_dict(torch.optim.SGD(model.parameters()).state_dict()),
            ValueError,
            "another",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    optimizer = NaturalGradient(model, structure="kfac")
    half_mse_loss(model.forward(x), 0).backward()
    with pytest.raises(RuntimeError, match=r"model\.forward"):
        optimizer.step()
