"""Whitening's two backends, its state, and its automatic step size."""

import copy
import io
import itertools
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_comparison import build_network, compute_test_loss, copy_parameters, create_adamw, train_model

from natgrad.torch import NaturalGradient, fisher

create_whitening = partial(NaturalGradient, structure="whitening")


def use_device_path(monkeypatch):
    monkeypatch.setattr("natgrad.torch._whitening.stepper.has_native_kernels", lambda _: False)


@pytest.fixture(params=["host", "device"])
def backend(request, monkeypatch):
    if request.param == "device":
        use_device_path(monkeypatch)


def build_parameters(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.ParameterList(0.1 * torch.randn(shape, dtype=dtype) for shape in shapes)


def apply_gradients(model, optimizer, steps, skipped_index=None):
    """The gradients have correlated entries, and depend only on the step."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, parameter in enumerate(model):
            gradient = torch.randn(parameter.shape, generator=generator).cumsum(0).to(parameter.dtype)
            parameter.grad = None if index == skipped_index and step % 3 else gradient
        optimizer.step()


def test_host_and_device_paths_agree(monkeypatch):
    """The shapes have padded tiles on either side, a kernel, vectors, and a stack whose middle block is skipped."""
    shapes = [(41, 67), (41, 67), (41, 67), (131, 50), (24, 5, 3, 3), (300, 4), (9,), (1,), (3, 40, 50)]
    results = []
    for _ in range(2):
        model = build_parameters(*shapes)
        apply_gradients(model, optimizer := create_whitening(model, weight_decay=1), range(40), skipped_index=1)
        results.append(copy_parameters(model))
        use_device_path(monkeypatch)
    assert "67 in 2 tiles" in optimizer.summary() and "131 in 3 tiles" in optimizer.summary()
    assert (results[0] - copy_parameters(build_parameters(*shapes))).norm() > 1
    torch.testing.assert_close(*results, atol=1e-7, rtol=0)


def test_updates_of_kronecker_distributed_gradients_are_white(backend):
    model = build_parameters((6, 5))
    optimizer = create_whitening(model, momentum=0)
    left, right = (torch.linalg.qr(torch.randn(n, n).double())[0] * torch.logspace(0, 1, n) for n in (6, 5))
    gradients, updates = left @ torch.randn(900, 6, 5).double() @ right.T, []
    for gradient in gradients:
        model[0].grad, before = gradient, copy_parameters(model)
        optimizer.step()
        updates.append(F.normalize(copy_parameters(model) - before, dim=0))
    assert torch.linalg.cond(gradients.flatten(1).T.cov()) > 3000
    assert torch.linalg.cond(torch.stack(updates[200:]).T.cov()) < 3


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_loss_does_not_matter(scale, backend):
    def compute_loss(model, scale):
        x = torch.randn(64, 4)
        return scale * F.l1_loss(model(x), x[:, :1] * x[:, 1:2])

    create_model = partial(build_network, 4, 16, 1)
    models = [train_model(create_model, partial(compute_loss, scale=s), create_whitening, 100) for s in (1, scale)]
    losses = [compute_test_loss(model, partial(compute_loss, scale=1)) for model in models]
    assert losses[1] == pytest.approx(losses[0], rel=0.15) and losses[0] < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_state_resumes_bit_identically(dtype, backend):
    model = build_parameters((40, 67), (40, 67), (9,), dtype=dtype)
    apply_gradients(model, optimizer := create_whitening(model), range(11))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = NaturalGradient(resumed_model := copy.deepcopy(model))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    runs = [(model, optimizer), (resumed_model, resumed), pickle.loads(pickle.dumps((model, optimizer)))]
    for run in runs:
        apply_gradients(*run, range(11, 40))
    assert all(torch.equal(copy_parameters(model), copy_parameters(other)) for other, _ in runs[1:])


def test_a_gradient_that_is_not_finite_changes_no_parameter(backend):
    model = build_parameters((20, 20), (9,))
    apply_gradients(model, optimizer := create_whitening(model, weight_decay=1), range(5))
    before, model[1].grad[0] = copy_parameters(model), torch.inf
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step()
        assert optimizer.last_step.outcome == "not-finite"
    assert torch.equal(copy_parameters(model), before)
    apply_gradients(model, optimizer, range(5, 40))
    assert optimizer.last_step.outcome == "taken" and copy_parameters(model).isfinite().all()


def test_a_parameter_stops_when_its_gradient_becomes_zero(backend):
    model = build_parameters((20, 20))
    apply_gradients(model, optimizer := create_whitening(model), range(20))
    model[0].grad.zero_()
    distances = []
    for _ in range(100):
        before = copy_parameters(model)
        optimizer.step()
        distances.append((copy_parameters(model) - before).norm())
    assert distances[-1] < 1e-3 * distances[0]


def test_parameters_may_be_unfrozen_converted_or_laid_out_in_any_way(backend):
    unaligned = torch.frombuffer(bytearray(4 * 9 + 1), dtype=torch.float32, offset=1)
    model = nn.ParameterList(
        [torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last), unaligned, torch.randn(5, 5)]
    )
    initial, optimizer = copy.deepcopy(model), create_whitening(model)
    model[2].requires_grad_(False)
    apply_gradients(model[:2], optimizer, range(3))
    assert [torch.equal(*pair) for pair in zip(model, initial, strict=True)] == [False, False, True]
    apply_gradients(model.requires_grad_().double(), optimizer, range(3))
    assert not torch.equal(model[2], initial[2].double())
    assert all(optimizer.state[parameter]["momentum"].dtype == torch.float64 for parameter in model)


def test_an_update_invalidates_a_graph_that_saved_the_parameter():
    model = build_parameters((3, 3))
    loss = model[0].square().sum()
    apply_gradients(model, create_whitening(model), range(1))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def count_state_entries(optimizer):
    return sum(tensor.numel() for state in optimizer.state.values() for tensor in state.values())


@pytest.mark.parametrize("shape", [(8, 768), (768, 8), (768, 768), (197, 769), (64, 3, 7, 7), (5000,), (2, 5000)])
def test_the_state_has_at_most_four_times_the_entries(shape):
    model = build_parameters(shape)
    apply_gradients(model, optimizer := create_whitening(model), range(1))
    assert model[0].numel() < count_state_entries(optimizer) <= 4 * model[0].numel()


def test_memory_bounds_the_state():
    model = build_parameters((200, 200))
    apply_gradients(model, optimizer := create_whitening(model, memory=0.6), range(1))
    assert 0.4e6 < 8 * count_state_entries(optimizer) <= 0.6e6
    with pytest.raises(MemoryError, match="memory"):
        apply_gradients(model, create_whitening(model, memory=0.3), range(1))


def test_a_small_batch_gets_smaller_tiles_and_leaves_no_hooks():
    entry_counts = []
    for row_count in (4, 4096):
        model = build_network(512, 512, 4)
        optimizer = NaturalGradient(model)
        model(torch.randn(row_count, 512)).abs().mean().backward()
        optimizer.step()
        entry_counts.append(count_state_entries(optimizer))
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert entry_counts[0] < entry_counts[1] / 2


def test_trained_weights_get_shorter_steps_than_random_ones():
    model = build_parameters((96, 96), (96, 96))
    with torch.no_grad():
        model[0].add_(0.03 * torch.randn(96, 4) @ torch.randn(4, 96))
    initial = copy.deepcopy(model)
    apply_gradients(model, create_whitening(model), range(1))
    trained_distance, random_distance = ((new - old).norm() for new, old in zip(model, initial, strict=True))
    assert 0 < trained_distance < random_distance / 5


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_a_step_size_that_is_far_off_is_corrected(scale, backend):
    """The minimum is `scale` away from the start, and there is no scheduler."""
    model = build_parameters((12, 12))
    optimizer, target = create_whitening(model), model[0].detach() + scale * torch.randn(12, 12)
    for _ in range(300):
        optimizer.zero_grad()
        (model[0] - target).square().sum().backward()
        optimizer.step()
    assert (model[0] - target).abs().mean() < 0.1 * scale


class Sine(nn.Module):
    def forward(self, x):
        return (30 * x).sin()


def test_a_network_that_is_sensitive_to_its_small_weights_learns():
    def create_model():
        model = build_network(2, 32, 32, 32, 1, activation=Sine)
        for layer, bound in zip(
            model[::2], itertools.chain([0.5], itertools.repeat((6 / 32) ** 0.5 / 30)), strict=False
        ):
            nn.init.uniform_(layer.weight, -bound, bound)
        return model

    def compute_loss(model):
        x = 2 * torch.rand(256, 2) - 1
        return F.l1_loss(model(x), (12 * x[:, :1] * x[:, 1:]).sin())

    loss, adamw_loss = (
        compute_test_loss(train_model(create_model, compute_loss, create, 300), compute_loss)
        for create in (NaturalGradient, partial(create_adamw, learning_rate=1e-3))
    )
    assert loss < 2 * adamw_loss < 0.1


def test_training_recovers_from_a_lasting_rise_of_the_gradient():
    def compute_distance(first_step_scale):
        model = build_parameters((20, 20))
        optimizer = create_whitening(model)
        for step in range(80):
            scale = first_step_scale if step < 40 else 1
            model[0].grad, before = scale * torch.randn(20, 20).double(), copy_parameters(model)
            optimizer.step()
        return (copy_parameters(model) - before).norm()

    assert compute_distance(1e-8) > 0.2 * compute_distance(1)


def test_rarely_used_rows_of_an_embedding_table_do_not_grow():
    torch.manual_seed(0)
    model = nn.Embedding(5000, 8)
    optimizer = create_whitening(model)
    for _ in range(300):
        optimizer.zero_grad()
        (model(torch.randint(5000, (100,))) * torch.randn(100, 8)).sum().backward()
        optimizer.step()
    assert 1 < model.weight.detach().std() < 1.3


def test_a_resized_parameter_is_an_error():
    model = build_parameters((4, 4))
    apply_gradients(model, optimizer := create_whitening(model), range(1))
    model[0].data = torch.ones(5, 4).double()
    with pytest.raises(ValueError, match="resizing"):
        apply_gradients(model, optimizer, range(1))


def test_a_small_model_compiles_without_a_graph_break():
    model = build_network(3, 8, 3)
    optimizer = NaturalGradient(model)
    torch.compile(model, backend="eager", fullgraph=True)(torch.randn(8, 3)).abs().mean().backward()
    optimizer.step()
    assert optimizer.last_step.outcome == "taken"


def test_least_squares_changes_to_whitening_when_the_loss_gains_another_term():
    torch.manual_seed(0)
    model, x = build_network(3, 8, 1), torch.randn(32, 3)
    optimizer = NaturalGradient(model)
    for loss_fn, expected in [(F.mse_loss, "sample-space"), (F.l1_loss, "whitening")]:
        optimizer.zero_grad()
        loss_fn(model(x), x[:, :1]).backward()
        optimizer.step()
        assert optimizer.last_step.outcome == "taken" and optimizer.summary().splitlines()[-1].startswith(expected)


@pytest.mark.parametrize("argument", [{"damping": 0.1}, {"kl_limit": 0.1}, {"kind": "exact"}, {"rule": "fixed"}])
def test_an_argument_of_a_fisher_selects_one(argument):
    model = build_network(3, 8, 3)
    optimizer = NaturalGradient(model, **argument)
    F.cross_entropy(model(torch.randn(8, 3)), torch.arange(8) % 3).backward()
    optimizer.step()
    assert optimizer.summary().splitlines()[-1].startswith("kfac")
    with pytest.raises(ValueError, match=f"takes no {next(iter(argument))}"):
        create_whitening(model, **argument)


def test_whitening_is_no_structure_of_a_fisher():
    with pytest.raises(ValueError, match="kfac"):
        fisher(nn.Linear(2, 1), F.mse_loss, [(torch.eye(2), torch.ones(2, 1))], structure="whitening")
