"""Checks that recording and replay coexist with other threads and with PyTorch's process-wide state."""

import contextlib
import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch_tools import (
    LambdaModule,
    assert_close,
    build_fixed_optimizer,
    build_mlp,
    build_scalar_linear,
    compute_dense_fisher,
    flatten_gradients,
    flatten_parameters,
    half_mse_loss,
    make_column,
    run_step,
    run_steps,
)

from natgrad.torch import NaturalGradient, fisher
from natgrad.torch._flags import disable_tf32

TIMEOUT_SECONDS = 60


def get_global_state():
    backends = torch.backends
    return {
        "checkpoint": dict(vars(checkpoint)),
        "kernels": (backends.mkldnn.enabled, backends.cudnn.enabled, backends.cuda.flash_sdp_enabled()),
        "stance": torch._dynamo.eval_frame._stance.stance,
        "precision": (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision),
    }


@contextlib.contextmanager
def enable_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("options", [{"structure": "kfac"}, {"structure": "kfac", "rule": "trust-region"}])
def test_two_models_in_two_threads_are_independent(float64_default, options):
    def train(initial_model, wait):
        def forward(self, x):
            wait()
            return checkpoint.checkpoint(lambda x: self.head(self.gru(x)[0][:, -1]), x, use_reentrant=False)

        model = LambdaModule(forward, **copy.deepcopy(initial_model))
        run_steps(model, NaturalGradient(model, **options), x, y, 10)
        return flatten_parameters(model)

    def yield_to_other_thread():
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(0.05)
        barrier.reset()

    initial_models = [{"gru": nn.GRU(2, 3, batch_first=True), "head": nn.Linear(3, 1)} for _ in range(2)]
    x, y, barrier = torch.randn(8, 3, 2), torch.randn(8, 1), threading.Barrier(2)
    expected = [train(model, lambda: None) for model in initial_models]
    with enable_tf32(), ThreadPoolExecutor(2) as executor:
        state = get_global_state()
        assert_close(list(executor.map(train, initial_models, [yield_to_other_thread] * 2)), expected)
        assert get_global_state() == state


def test_a_replay_leaves_recording_and_checkpoints_enabled_in_other_threads():
    def train_other_model():
        calls = []
        other = LambdaModule(
            lambda self, x: checkpoint.checkpoint(lambda x: (calls.append(1), self.net(x))[1], x, use_reentrant=False),
            net=build_mlp(2, 3, 1),
        )
        optimizer = NaturalGradient(other, structure="kfac")
        half_mse_loss(other(x), y).backward()
        call_count = len(calls)
        optimizer.step()
        results.append((call_count, optimizer.last_step.outcome))

    def forward(self, x):
        executor.submit(train_other_model).result(TIMEOUT_SECONDS)
        return checkpoint.checkpoint(self.net, x, use_reentrant=False)

    model, x, y, results = LambdaModule(forward, net=build_mlp(2, 3, 1)), torch.randn(8, 2), torch.randn(8, 1), []
    with ThreadPoolExecutor(1) as executor:
        run_step(model, NaturalGradient(model, structure="kfac"), x, y)
    assert len(results) > 1 and all(call_count > 1 and outcome == "taken" for call_count, outcome in results)


def test_a_loader_thread_sees_no_repeated_random_numbers():
    """The loader draws during every forward pass, including the replays."""

    def draw_numbers():
        numbers.extend([torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()])

    def forward(self, x):
        executor.submit(draw_numbers).result(TIMEOUT_SECONDS)
        return self.net(F.dropout(x + torch.randn_like(x) * torch.rand(()), 0.1))

    model, x, y, numbers = LambdaModule(forward, net=build_mlp(2, 3, 1)), torch.randn(8, 2), torch.randn(8, 1), []
    with ThreadPoolExecutor(1) as executor:
        run_steps(model, NaturalGradient(model, structure="kfac"), x, y, 10)
        fisher(model, half_mse_loss, [(x, y)], "matrix-free").trace()
    assert len(set(numbers)) == len(numbers) > 60


def test_a_single_threaded_replay_restores_the_generators_of_python_and_numpy(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    model = LambdaModule(lambda self, x: self.net(x * random.random() * np.random.rand()), net=nn.Linear(2, 1))
    optimizer = NaturalGradient(model, structure="kfac")
    half_mse_loss(model(torch.randn(8, 2)), torch.randn(8, 1)).backward()
    states = random.getstate(), np.random.get_state()[2]
    optimizer.step()
    assert (random.getstate(), np.random.get_state()[2]) == states


RANDOM_FUNCTIONS = {
    "dropout": F.dropout,
    "native dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "factories": lambda x: x * torch.randn(x.shape) + torch.rand(3) * torch.randint(1, 9, (3,)) + torch.randperm(3),
    "like": lambda x: x * torch.randn_like(x) * torch.rand_like(x) * torch.randint_like(x, 1, 9),
    "distributions": lambda x: x * torch.poisson(torch.distributions.Gamma(torch.ones(3), 0.1).sample()) + x,
    "rrelu": lambda x: F.rrelu(x, training=True),
    "attention": lambda x: x * F.scaled_dot_product_attention(*[torch.ones(1, 1, 8, 3)] * 3, dropout_p=0.5)[0, 0],
}


@pytest.mark.parametrize("name", RANDOM_FUNCTIONS)
@pytest.mark.parametrize("location", ["model", "loss"])
def test_a_replay_repeats_the_random_numbers_without_advancing_the_generator(float64_default, name, location):
    """The outputs are linear in the parameters, so one undamped step zeroes the gradient for the same draws."""
    in_model, in_loss = (RANDOM_FUNCTIONS[name] if key == location else torch.clone for key in ("model", "loss"))
    model, x, y = (
        LambdaModule(lambda self, x: in_model(self.w * x), w=nn.Parameter(torch.ones(3))),
        *torch.randn(2, 8, 3),
    )
    optimizer = build_fixed_optimizer(model, structure="dense")

    def run_backward():
        optimizer.zero_grad()
        torch.manual_seed(1)
        half_mse_loss(in_loss(model(x)), y + 5 * x).backward()

    run_backward()
    state = torch.get_rng_state()
    optimizer.step()
    assert torch.equal(torch.get_rng_state(), state)
    run_backward()
    assert_close(model.w.grad, torch.zeros(3))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_nested_checkpoints_with_dropout_and_a_custom_function_give_the_same_steps(float64_default, is_reentrant):
    def train(call):
        def run_block(layer, x):
            return F.dropout(Square.apply(layer(F.dropout(x, 0.2)).tanh()), 0.2)

        def forward(self, x):
            x = call(run_block, self.layers[0], x)
            x = call(lambda x: call(run_block, self.layers[2], run_block(self.layers[1], x)) + x, x)
            return call(lambda x: (x, self.layers[3](x)), F.dropout(x, 0.2))[1]

        torch.manual_seed(0)
        model = LambdaModule(forward, layers=nn.ModuleList(nn.Linear(3, 3) for _ in range(4)))
        x, y = torch.randn(16, 3, requires_grad=True), torch.randn(16, 3)
        run_steps(model, NaturalGradient(model, structure="kfac"), x, y, 3)
        return flatten_parameters(model)

    actual = train(lambda function, *args: checkpoint.checkpoint(function, *args, use_reentrant=is_reentrant))
    assert_close(actual, train(lambda function, *args: function(*args)))


def test_a_reentrant_checkpoint_that_cannot_be_replayed_is_rejected():
    model = LambdaModule(
        lambda self, x: Square.apply(checkpoint.checkpoint(self.layer, x, use_reentrant=True)), layer=nn.Linear(2, 1)
    )
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        compute_dense_fisher(model, torch.randn(4, 2, requires_grad=True), torch.randn(4, 1))


class Tf32Emulation(TorchFunctionMode):
    """Truncates the operands of linear layers to 10 mantissa bits whenever TF32 is enabled."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and torch.backends.cuda.matmul.allow_tf32:
            truncated = [(x.detach().view(torch.int32) & -0x2000).view(torch.float32) for x in args[:2]]
            args = (*(x + (value - x.detach()) for x, value in zip(args, truncated, strict=False)), *args[2:])
        return func(*args, **(kwargs or {}))


def test_tf32_does_not_affect_the_curvature():
    def compute_step_and_fisher():
        torch.manual_seed(0)
        model, x, y = build_mlp(16, 32, 32, 2), torch.randn(64, 16), torch.randint(2, (64,))
        optimizer, before = NaturalGradient(model, structure="kfac"), flatten_parameters(model)
        F.cross_entropy(model(x), y).backward()
        with Tf32Emulation():
            product = fisher(model, F.cross_entropy, [(x, y)], "matrix-free") @ before
            optimizer.step()
        return flatten_parameters(model) - before, product

    expected = compute_step_and_fisher()
    with enable_tf32():
        assert_close(compute_step_and_fisher(), expected, atol=1e-6, rtol=0)
        assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize("flags", [torch.backends, torch.backends.cuda.matmul])
def test_disabling_tf32_restores_the_precision_flags(flags):
    torch.backends.cuda.matmul.fp32_precision = "none"
    flags.fp32_precision = "tf32"
    try:
        state = get_global_state()
        with disable_tf32(torch.device("cuda")):
            assert "tf32" not in get_global_state()["precision"]
        assert get_global_state() == state
    finally:
        flags.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


@pytest.mark.parametrize("loss_scale", [None, 1024.0])
@pytest.mark.parametrize("rule", ["fixed", "online"])
def test_clipping_by_norm_shortens_a_step_without_kl_clipping(rule, loss_scale):
    def compute_update(max_norm):
        model, scaler = build_scalar_linear(), torch.amp.GradScaler("cpu", loss_scale or 1, enabled=bool(loss_scale))
        optimizer = build_fixed_optimizer(model, structure="kfac", rule=rule, damping=1.0)
        scaler.scale(half_mse_loss(model(make_column(2)), make_column(0))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        assert flatten_gradients(model).item() == pytest.approx(min(4, max_norm), rel=1e-5)
        scaler.step(optimizer)
        return 1 - model.weight.item()

    assert compute_update(1) == pytest.approx(compute_update(100) / 4, rel=1e-4)


@pytest.mark.parametrize("pass_count, loss_scale", [(2, 1), (1, 128), (3, 128)])
def test_averaging_or_unscaling_the_gradients_is_not_clipping(pass_count, loss_scale):
    optimizer = build_fixed_optimizer(model := build_scalar_linear(), structure="kfac")
    for _ in range(pass_count):
        (loss_scale * half_mse_loss(model(make_column(2)), make_column(0))).backward()
    model.weight.grad /= pass_count * loss_scale
    optimizer.step()
    assert model.weight.item() == pytest.approx(0, abs=1e-5)
