"""Edge cases of the PyTorch optimizer and Fisher, each with a known answer."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch_tools import (
    LambdaModule,
    assert_close,
    build_fixed_optimizer,
    build_mlp,
    build_scalar_linear,
    compute_dense_fisher,
    compute_gauss_newton,
    copy_state_tensors,
    flatten_parameters,
    half_mse_loss,
    make_column,
    run_step,
    run_steps,
)

from natgrad.torch import NaturalGradient, fisher

pytestmark = pytest.mark.usefixtures("float64_default")


def make_matrix(*rows):
    return torch.tensor(rows, dtype=torch.float64)


def test_batch_norm_statistics_update_once_per_step():
    model = nn.Sequential(norm := nn.BatchNorm1d(1), nn.Linear(1, 1))
    run_step(model, NaturalGradient(model, structure="kfac"), make_column(1, 3), make_column(0, 1))
    assert (norm.running_mean.item(), norm.running_var.item()) == pytest.approx((0.2, 1.1))
    assert norm.num_batches_tracked == 1


@pytest.mark.parametrize("is_training, expected", [(False, [[5, 2], [2, 1]]), (True, [[1, 0], [0, 1]])])
def test_the_batch_norm_fisher_follows_the_training_mode(is_training, expected):
    model = nn.BatchNorm1d(1, eps=1e-14).train(is_training)
    assert_close(compute_dense_fisher(model, make_column(1, 3), make_column(0, 0)), make_matrix(*expected))
    assert model.training == is_training and model.num_batches_tracked == 0


def test_in_place_operations_give_the_same_steps():
    def build_model(in_place):
        def forward(self, x):
            hidden = F.relu(self.first(x), inplace=in_place)
            branch = self.second(hidden)
            return self.last(branch.add_(hidden) if in_place else branch + hidden)

        torch.manual_seed(1)
        return LambdaModule(forward, first=nn.Linear(2, 3), second=nn.Linear(3, 3), last=nn.Linear(3, 1))

    x, y, runs = torch.randn(8, 2), torch.randn(8, 1), []
    for model in map(build_model, (False, True)):
        run_steps(model, optimizer := NaturalGradient(model, structure="kfac"), x, y, 3)
        runs.append([flatten_parameters(model), *copy_state_tensors(optimizer)])
    assert_close(*runs)


def test_the_fisher_includes_both_uses_of_a_shared_layer():
    model, x = LambdaModule(lambda self, x: self.layer(self.layer(x)), layer=build_scalar_linear(2)), make_column(1)
    assert compute_dense_fisher(model, x, x).item() == pytest.approx(16)
    assert compute_dense_fisher(model, x, x, structure="kfac").item() == pytest.approx(12.5)
    run_step(model, build_fixed_optimizer(model, structure="dense"), x, x)
    assert model.layer.weight.item() == pytest.approx(2 - 12 / 16)


def test_multihead_attention_projections_get_kronecker_factors():
    model = LambdaModule(lambda self, x: self.attention(x, x, x)[0], attention=nn.MultiheadAttention(4, 2))
    before, optimizer = copy.deepcopy(model), NaturalGradient(model, structure="kfac")
    run_step(model, optimizer, torch.randn(2, 3, 4), torch.randn(2, 3, 4))
    assert not any(map(torch.equal, model.parameters(), before.parameters()))
    assert optimizer.summary().count("Kronecker") == 2


def test_fused_attention_has_the_fisher_of_unfused_attention():
    def attend(self, x, is_fused):
        q, k, v = self.project(x)[:, None].chunk(3, -1)
        return F.scaled_dot_product_attention(q, k, v) if is_fused else (q @ k.mT / 2).softmax(-1) @ v

    layer, batch, v = nn.Linear(4, 12), [(torch.randn(2, 3, 4), torch.randn(2, 1, 3, 4))], torch.randn(60)
    fused, unfused = (
        LambdaModule(lambda self, x, is_fused=is_fused: attend(self, x, is_fused), project=layer)
        for is_fused in (True, False)
    )
    assert_close(
        fisher(fused, half_mse_loss, batch, "matrix-free") @ v,
        compute_gauss_newton(unfused, half_mse_loss, *batch[0]) @ v,
    )


def test_a_tied_embedding_has_the_exact_fisher_and_stays_tied():
    model = nn.Sequential(nn.Embedding(2, 1), nn.Linear(1, 2, bias=False))
    model[1].weight = model[0].weight = nn.Parameter(make_column(1, -1))
    x, y = torch.tensor([0]), torch.tensor([1])
    expected = make_matrix([0.944942, -0.314981], [-0.314981, 0.104994])
    assert_close(compute_dense_fisher(model, x, y, F.cross_entropy), expected, atol=1e-6, rtol=0)
    run_step(model, build_fixed_optimizer(model, structure="dense", damping=0.1), x, y, F.cross_entropy)
    expected_update = torch.linalg.solve(expected + 0.1 * torch.eye(2), model[0].weight.grad)
    assert_close(model[0].weight.detach(), make_column(1, -1) - expected_update, atol=1e-4, rtol=0)
    assert model[0].weight is model[1].weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("structure", ["auto", "kfac"])
def test_an_lstm_has_the_exact_fisher_and_trains(dtype, structure):
    model = LambdaModule(
        lambda self, x: self.head(self.lstm(x)[0][:, -1]), lstm=nn.LSTM(2, 3, batch_first=True), head=nn.Linear(3, 1)
    )
    model, x, y, v = (value.to(dtype) for value in (model, torch.randn(2, 4, 2), torch.randn(2, 1), torch.randn(88)))
    assert_close(
        fisher(model, half_mse_loss, [(x, y)], "matrix-free") @ v, compute_gauss_newton(model, half_mse_loss, x, y) @ v
    )
    before = copy.deepcopy(model)
    losses = run_steps(model, NaturalGradient(model, structure=structure), x, y, 20)
    assert losses[-1] < 0.9 * losses[0] and not any(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize("structure", ["kfac", "dense"])
def test_a_parameter_outside_any_layer_gets_the_exact_step(structure):
    scalar_model = LambdaModule(lambda self, x: self.s * x, s=nn.Parameter(torch.tensor(0.0)))
    list_model = LambdaModule(lambda self, x: self.s[0] * x, s=nn.ParameterList([torch.zeros(1)]))
    for model in (scalar_model, list_model):
        x, y = torch.tensor([1.0, 2]), torch.tensor([3.0, 6])
        assert compute_dense_fisher(model, x, y, structure=structure).item() == pytest.approx(2.5)
        run_step(model, build_fixed_optimizer(model, structure=structure), x, y)
        assert flatten_parameters(model).item() == pytest.approx(3)


def test_frozen_unused_and_skipped_layers_are_not_updated():
    def forward(self, x):
        x = self.half_frozen(self.frozen(x))
        return self.conditional(x) if self.is_odd else x

    model = LambdaModule(
        forward, **{name: nn.Linear(2, 2) for name in ("frozen", "half_frozen", "unused", "conditional")}
    )
    model.frozen.requires_grad_(False), model.half_frozen.bias.requires_grad_(False)
    before, optimizer = copy.deepcopy(model), NaturalGradient(model, structure="kfac", weight_decay=0.1)
    for step_index in range(9):
        model.is_odd = step_index % 2
        previous = step_index > 1 and (copy_state_tensors(optimizer)[-4::2], flatten_parameters(model.conditional))
        run_step(model, optimizer, torch.randn(8, 2), torch.randn(8, 2))
        if previous and not model.is_odd:
            assert_close(
                (copy_state_tensors(optimizer)[-4::2], flatten_parameters(model.conditional)), previous, atol=0, rtol=0
            )
    updated_names = {
        name for name, parameter in model.named_parameters() if not torch.equal(parameter, before.get_parameter(name))
    }
    assert updated_names == {"half_frozen.weight", "conditional.weight", "conditional.bias"}


def test_the_input_factor_has_no_constant_column_without_a_bias():
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    run_step(model, optimizer := build_fixed_optimizer(model), make_matrix([1, 0], [0, 2]), make_column(1, 4))
    assert_close(copy_state_tensors(optimizer)[1], make_matrix([0.5, 0], [0, 2]))
    assert_close(flatten_parameters(model), torch.tensor([1.0, 2]))


@pytest.mark.parametrize("structure", ["kfac", "dense"])
def test_a_depthwise_convolution_has_independent_channels(structure):
    model, x = nn.Conv2d(2, 2, 1, groups=2, bias=False), torch.tensor([1.0, 2]).view(1, 2, 1, 1)
    assert_close(compute_dense_fisher(model, x, x, structure=structure), make_matrix([1, 0], [0, 4]))


def test_groups_step_as_separate_convolutions():
    grouped, convolutions = nn.Conv2d(4, 6, 3, groups=2), nn.ModuleList(nn.Conv2d(2, 3, 3) for _ in range(2))
    for convolution, weight, bias in zip(convolutions, grouped.weight.chunk(2), grouped.bias.chunk(2), strict=True):
        convolution.load_state_dict({"weight": weight, "bias": bias})
    separate = LambdaModule(
        lambda self, x: torch.cat(
            [convolution(chunk) for convolution, chunk in zip(self.convolutions, x.chunk(2, 1), strict=True)], 1
        ),
        convolutions=convolutions,
    )
    x, y = torch.randn(5, 4, 4, 4), torch.randn(5, 6, 2, 2)
    for model in (grouped, separate):
        run_step(model, build_fixed_optimizer(model, damping=0.01), x, y)
    assert_close(grouped.weight, torch.cat([convolution.weight for convolution in convolutions]))


@pytest.mark.parametrize("structure", ["kfac", "dense"])
def test_a_stride_does_not_rescale_the_fisher(structure):
    model, x = nn.Conv1d(1, 1, 1, stride=2, bias=False), torch.tensor([[[1.0, 5, 2, 7]]])
    assert compute_dense_fisher(model, x, x[..., :2], structure=structure).item() == pytest.approx(5)


def test_ignored_tokens_do_not_affect_the_fisher_or_the_step():
    model, x, y = nn.Linear(3, 2), torch.randn(4, 3), torch.tensor([0, -100, 1, -100])
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    unmodified = compute_dense_fisher(model, x, y, F.cross_entropy, "kfac")
    assert_close(unmodified[-2:, -2:], make_matrix([0.25, -0.25], [-0.25, 0.25]))
    assert_close(compute_dense_fisher(model, x[::2], y[::2], F.cross_entropy, "kfac"), unmodified)
    assert_close(compute_dense_fisher(model, x * make_column(1, 50, 1, -7), y, F.cross_entropy, "kfac"), unmodified)
    run_step(model, optimizer := NaturalGradient(model, structure="kfac"), x, y, F.cross_entropy)
    before = [flatten_parameters(model), *copy_state_tensors(optimizer)]
    with pytest.warns(RuntimeWarning, match="no targets"):
        run_step(model, optimizer, x, torch.full((4,), -100), F.cross_entropy)
    assert_close([flatten_parameters(model), *copy_state_tensors(optimizer)], before, atol=0, rtol=0)


def test_sum_and_mean_reductions_scale_the_fisher_and_give_the_same_step():
    initial_model, x, y, runs = nn.Linear(1, 2, bias=False), make_column(1, 2), torch.randn(2, 2), []
    for reduction, scale in [("sum", 10), ("mean", 2.5)]:
        model, loss_fn = copy.deepcopy(initial_model), nn.MSELoss(reduction=reduction)
        assert_close(compute_dense_fisher(model, x, y, loss_fn), scale * torch.eye(2))
        sampled = torch.stack(
            [compute_dense_fisher(model, x, y, loss_fn, kind="sampled", seed=seed) for seed in range(200)]
        ).mean(0)
        assert_close(sampled, scale * torch.eye(2), atol=0.2 * scale, rtol=0)
        run_step(model, build_fixed_optimizer(model), x, y, loss_fn)
        runs.append(flatten_parameters(model))
    assert_close(*runs)


def test_pooled_tokens_do_not_count_as_loss_terms():
    model, x = LambdaModule(lambda self, x: self.layer(x).mean(1), layer=build_scalar_linear()), torch.ones(1, 3, 1)
    assert compute_dense_fisher(model, x, make_column(0)).item() == pytest.approx(1)
    for reduction in ("mean", "sum"):
        assert compute_dense_fisher(
            model, x, make_column(0), nn.MSELoss(reduction=reduction), "kfac"
        ).item() == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    "build_optimizer", [build_fixed_optimizer, NaturalGradient, lambda model: NaturalGradient(model, structure="kfac")]
)
def test_gradient_accumulation_matches_the_full_batch(build_optimizer):
    x, y, runs = make_column(1, 2, 3, 4), make_column(2, 3, 5, 9), []
    for micro_batch_count in (1, 2):
        optimizer = build_optimizer(model := build_scalar_linear())
        for _ in range(3):
            optimizer.zero_grad()
            for inputs, targets in zip(x.chunk(micro_batch_count), y.chunk(micro_batch_count), strict=True):
                (half_mse_loss(model(inputs), targets) / micro_batch_count).backward()
            optimizer.step()
        factors = copy_state_tensors(optimizer)
        runs.append([flatten_parameters(model), factors[0]])
        assert optimizer.state_dict()["state"][0]["run"][0]["fisher"]["history"]["steps"] == 3
        assert build_optimizer is not build_fixed_optimizer or (factors[1] * factors[3]).item() == pytest.approx(7.5)
    assert_close(*runs)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_steps(is_reentrant):
    x, y, runs = torch.randn(8, 2, requires_grad=True), torch.randn(8, 1), []
    for call in (lambda layer, x: layer(x), lambda layer, x: checkpoint(layer, x, use_reentrant=is_reentrant)):
        torch.manual_seed(1)
        layers = {"first": nn.Linear(2, 3), "last": nn.Linear(3, 1)}
        model = LambdaModule(
            lambda self, x, call=call: self.last(call(self.first, x).tanh() + self.first(2 * x)), **layers
        )
        run_steps(model, optimizer := NaturalGradient(model, structure="kfac"), x, y, 3)
        runs.append([flatten_parameters(model), *copy_state_tensors(optimizer)])
    assert_close(*runs)


@pytest.mark.parametrize("options", [{}, {"rule": "fixed", "lr": 0.1}])
def test_autocast_steps_are_independent_of_the_grad_scaler_scale(options):
    def run_scaled_step(inputs):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(inputs), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
        return [flatten_parameters(model), *copy_state_tensors(optimizer)[2::2]]

    initial_model, x, y, runs = build_mlp(3, 4, 3).float(), torch.randn(16, 3).float(), torch.randint(3, (16,)), []
    for scale in (1.0, 1024.0):
        model, scaler = copy.deepcopy(initial_model), torch.amp.GradScaler("cpu", scale)
        optimizer = NaturalGradient(model, structure="kfac", **options)
        runs.append(run_scaled_step(x))
    assert_close(*runs, atol=5e-3, rtol=5e-3)
    assert all(tensor.dtype == torch.float32 for tensor in runs[1]) and not torch.equal(
        runs[1][0], flatten_parameters(initial_model)
    )
    assert_close(run_scaled_step(1e6 * x), runs[1], atol=0, rtol=0)


def test_a_wide_output_layer_gets_a_diagonal_factor():
    model = nn.Linear(16, 50_000).float()
    run_step(
        model,
        optimizer := NaturalGradient(model, structure="kfac"),
        torch.randn(2, 16).float(),
        torch.tensor([1, 7]),
        F.cross_entropy,
    )
    assert "50000 diagonal" in optimizer.summary() and optimizer.last_step.outcome == "taken"


@pytest.mark.parametrize("input_scale, divisor", [(1, 2.01), (0, 0.01)])
def test_solve_is_accurate_with_repeated_eigenvalues(input_scale, divisor):
    model, a = nn.Linear(512, 1, bias=False).float(), F.pad(torch.ones(2), (0, 510)).float()
    solution = fisher(model, half_mse_loss, [(input_scale * a[None], torch.zeros(1, 1).float())]).solve(a, 0.01)
    assert_close(solution, a / divisor, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("structure", ["kfac", "ekfac", "sample-space"])
@pytest.mark.parametrize("nan_step", [0, 3])
def test_a_batch_with_nan_is_skipped_without_changing_the_state(structure, nan_step):
    model, x, y = build_mlp(2, 3, 1), torch.randn(8, 2), torch.randn(8, 1)
    optimizer = NaturalGradient(model, structure=structure)
    run_steps(model, optimizer, x, y, nan_step)
    before = [flatten_parameters(model), *(copy_state_tensors(optimizer) if nan_step else ())]
    with pytest.warns(RuntimeWarning, match="not finite"):
        run_step(model, optimizer, x.index_fill(0, torch.tensor(2), torch.nan), y)
    assert optimizer.last_step.outcome == "not-finite"
    assert_close(
        [flatten_parameters(model), *(copy_state_tensors(optimizer) if nan_step else ())], before, atol=0, rtol=0
    )
    losses = run_steps(model, optimizer, x, y, 3)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "options, step_count", [({"rule": "levenberg-marquardt"}, 2000), ({}, 400), ({"structure": "kfac"}, 400)]
)
def test_training_stays_stable_at_zero_loss(options, step_count):
    model, x = nn.Linear(2, 1), torch.randn(16, 1).repeat(1, 2)
    losses = run_steps(model, optimizer := NaturalGradient(model, **options), x, 3 * x[:, :1] + 1, step_count)
    assert (
        max(losses[-100:]) < 1e-20
        and flatten_parameters(model).abs().max() < 10
        and optimizer.last_step.damping < float("inf")
    )


def test_forward_passes_without_backward_retain_no_inputs_or_state():
    x, y, runs = torch.randn(8, 2), torch.randn(8, 1), []
    for forward_count in (0, 50):
        torch.manual_seed(1)
        optimizer, input_references = NaturalGradient(model := build_mlp(2, 3, 1), structure="kfac"), []
        run_step(model, optimizer, x, y)
        for is_training in [False, True] * forward_count:
            with torch.set_grad_enabled(not is_training):
                model.train(is_training)(inputs := torch.randn(4, 2, requires_grad=True))
            input_references.append(weakref.ref(inputs))
            del inputs
        assert not any(reference() is not None for reference in input_references)
        run_step(model, optimizer, x, y)
        runs.append(flatten_parameters(model))
    assert_close(*runs, atol=0, rtol=0)


def test_copies_of_the_model_are_detached_from_the_optimizer():
    model, x, y = build_mlp(2, 3, 1), torch.randn(8, 2), torch.randn(8, 1)
    run_step(model, optimizer := NaturalGradient(model, structure="kfac"), x, y)
    assert b"natgrad" not in pickle.dumps(model)
    for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        outputs = model_copy(x)
        assert type(outputs) is torch.Tensor and torch.equal(outputs, model(x))
        half_mse_loss(outputs, y).backward()
    with pytest.raises(RuntimeError, match="saw no backward"):
        optimizer.step()


@pytest.mark.parametrize("structure", ["kfac", "ekfac", "diagonal", "block", "dense", "sample-space", "matrix-free"])
@pytest.mark.parametrize("saved_step, step_count", [(3, 6), (14, 22)])
def test_resumed_training_matches_uninterrupted_training(structure, saved_step, step_count):
    def build_model_and_optimizer():
        torch.manual_seed(1)
        model = build_mlp(3, 4, 3)
        return model, NaturalGradient(model, structure=structure, kind="sampled", refresh_every=4)

    x, y = torch.randn(16, 3), torch.randint(3, (16,))
    run_steps(*(uninterrupted := build_model_and_optimizer()), x, y, step_count, F.cross_entropy)
    run_steps(*(interrupted := build_model_and_optimizer()), x, y, saved_step, F.cross_entropy)
    torch.save([component.state_dict() for component in interrupted], file := io.BytesIO())
    for component, saved in zip(
        resumed := build_model_and_optimizer(), torch.load(io.BytesIO(file.getvalue())), strict=True
    ):
        component.load_state_dict(saved)
    for run in (resumed, copy.deepcopy(interrupted)):
        run_steps(*run, x, y, step_count - saved_step, F.cross_entropy)
        assert torch.equal(flatten_parameters(run[0]), flatten_parameters(uninterrupted[0]))


def test_the_optimizer_leaves_the_model_unchanged_and_removes_its_hooks():
    model = build_mlp(2, 3, 1)
    before = repr(model), list(model.state_dict())
    first, second = NaturalGradient(model, structure="kfac"), NaturalGradient(model, structure="kfac")
    run_step(model, second, torch.randn(4, 2), torch.randn(4, 1))
    assert (repr(model), list(model.state_dict())) == before
    first.close()
    del second
    gc.collect()
    assert not model._forward_hooks and not model._forward_pre_hooks


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("loss_fn", [half_mse_loss, nn.MSELoss()])
def test_targets_that_would_broadcast_are_rejected(loss_fn):
    model, x = build_scalar_linear(0), make_column(1, 2, 3)
    with pytest.raises(ValueError, match="broadcast"):
        run_step(model, build_fixed_optimizer(model), x, x[:, 0], loss_fn)
    with pytest.raises(ValueError, match="broadcast"):
        compute_dense_fisher(model, x, x[:, 0], loss_fn)


def test_the_operator_is_fixed_and_symmetric_with_shuffling_and_dropout():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 3))
    loader = DataLoader(TensorDataset(torch.randn(20, 3), torch.randint(3, (20,))), 8, shuffle=True)
    operator, (u, v) = fisher(model, nn.CrossEntropyLoss(), loader, "matrix-free", "sampled"), torch.randn(2, 31)
    product = operator @ v
    nn.init.zeros_(model.eval()[0].weight)
    assert torch.equal(product, operator @ v) and not model[1].training
    assert_close(u @ product, v @ (operator @ u))


def test_kl_limit_clips_the_step():
    model = build_scalar_linear(2)
    run_step(model, optimizer := build_fixed_optimizer(model, kl_limit=0.005), make_column(2), make_column(0))
    assert model.weight.item() == pytest.approx(1.95)
    run_step(model, optimizer, make_column(2), model(make_column(2)).detach())
    assert model.weight.item() == pytest.approx(1.95) and optimizer.last_step.outcome == "taken"
