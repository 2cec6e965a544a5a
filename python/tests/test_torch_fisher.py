"""Compares `natgrad.torch.fisher` with autograd Jacobians and closed forms."""

import pickle

import pytest
import torch
from scipy.sparse.linalg import eigsh
from torch import nn
from torch.nn import functional as F
from torch_tools import (
    LambdaModule,
    assert_close,
    build_mlp,
    compute_dense_fisher,
    compute_gauss_newton,
    compute_jacobian,
    flatten_parameters,
    half_mse_loss,
    run_steps,
)

from natgrad.torch import UnknownLossError, fisher, penalty

pytestmark = pytest.mark.usefixtures("float64_default")

EXACT_STRUCTURES = ["dense", "sample-space", "matrix-free"]


def make_parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def build_cross_attention(**options):
    return LambdaModule(
        lambda self, x: self.layer(x.transpose(0, 1)[:2], *[x.transpose(0, 1)] * 2)[0].transpose(0, 1),
        layer=nn.MultiheadAttention(4, 2, **options),
    )


def build_tied_convolutions():
    model = nn.Sequential(nn.Conv1d(4, 6, 2, groups=2), nn.Tanh(), nn.ConvTranspose1d(6, 4, 2, groups=2))
    model[2].weight = model[0].weight
    return model


def build_lookup(table):
    return LambdaModule(lambda self, x: self.table((x > 0).long() + (x > 1)), table=table)


class Sine(torch.autograd.Function):
    """A custom Function without a second derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


MODELS = {
    "mlp": (lambda: build_mlp(3, 4, 2), (3,)),
    "conv1d": (lambda: nn.Conv1d(2, 4, 3, stride=2, padding=2, dilation=2, groups=2), (2, 7)),
    "conv2d": (lambda: nn.Conv2d(2, 2, (2, 3), (1, 2), (1, 0), padding_mode="reflect"), (2, 3, 5)),
    "conv3d": (lambda: nn.Conv3d(1, 2, (1, 3, 3), padding="same"), (1, 2, 2, 2)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 4, 2, 2, 1, 1, groups=2, dilation=2), (2, 2, 2)),
    "tied groups": (build_tied_convolutions, (4, 3)),
    "norms": (
        lambda: nn.Sequential(nn.GroupNorm(1, 2), nn.Softplus(), nn.LayerNorm((2, 3)), nn.RMSNorm(3), nn.PReLU()),
        (2, 3),
    ),
    "batch norm": (lambda: nn.Sequential(nn.Conv1d(2, 2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)), (2, 3)),
    "cross-attention": (build_cross_attention, (3, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 2, 0.0, batch_first=True), (2, 4)),
    "gru": (lambda: LambdaModule(lambda self, x: self.gru(x.transpose(0, 1))[1][0], gru=nn.GRU(2, 2)), (3, 2)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), (3,)),
    "einsum": (
        lambda: LambdaModule(lambda self, x: torch.einsum("bti,oi->bto", x, self.w), w=make_parameter(2, 3)),
        (2, 3),
    ),
    "left matmul": (
        lambda: LambdaModule(
            lambda self, x: (self.w @ x.T).T + x @ self.v[:, None], w=make_parameter(2, 3), v=make_parameter(3)
        ),
        (3,),
    ),
    "vector": (
        lambda: LambdaModule(lambda self, x: x @ self.w + self.b, w=make_parameter(3), b=make_parameter()),
        (3,),
    ),
    "experts": (
        lambda: LambdaModule(lambda self, x: (x.transpose(0, 1) @ self.w).transpose(0, 1), w=make_parameter(2, 3, 2)),
        (2, 3),
    ),
    "embedding": (
        lambda: LambdaModule(
            lambda self, x: self.table((x > 0).long() + (x > 1)) + self.positions[:2],
            table=nn.Embedding(3, 2, 0),
            positions=make_parameter(3, 2),
        ),
        (2,),
    ),
    "sparse embedding": (lambda: build_lookup(nn.Embedding(3, 2, sparse=True)), (2,)),
    "embedding bag": (lambda: build_lookup(nn.EmbeddingBag(3, 2)), (2,)),
    "lstm": (lambda: LambdaModule(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(2, 2, batch_first=True)), (3, 2)),
    "bilinear": (lambda: LambdaModule(lambda self, x: self.layer(x, x), layer=nn.Bilinear(2, 2, 2)), (2,)),
    "instance norm": (lambda: nn.Sequential(nn.InstanceNorm1d(2, affine=True), nn.MaxPool1d(2)), (2, 4)),
    "once differentiable": (
        lambda: LambdaModule(lambda self, x: Sine.apply(z := self.layer(x)) + z, layer=nn.Linear(3, 2)),
        (3,),
    ),
}


def build_problem(name, row_count=4):
    build_model, shape = MODELS[name]
    model, x = build_model(), torch.randn(row_count, *shape)
    return model, x, torch.randn_like(model(x))


@pytest.mark.parametrize("name", MODELS)
def test_every_structure_matches_gauss_newton_for_every_layer_type(name):
    model, x, y = build_problem(name)
    expected = compute_gauss_newton(model, half_mse_loss, x, y)
    v = torch.randn(len(expected))
    for structure in EXACT_STRUCTURES:
        operator = fisher(model, half_mse_loss, [(x, y)], structure, "exact", tolerance=1e-9)
        assert_close(operator @ v, expected @ v)
        assert_close(operator.solve(v, 0.1), torch.linalg.solve(expected + 0.1 * torch.eye(len(v)), v))
    assert_close(compute_dense_fisher(model, x, y), expected)
    for structure in ("diagonal", "block"):
        assert_close(fisher(model, half_mse_loss, [(x, y)], structure, "exact").diagonal(), expected.diag())
    for structure in ("kfac", "ekfac"):
        operator = fisher(model, half_mse_loss, [(x, y)], structure, "exact")
        assert 0.1 < operator.trace() / expected.trace() < 10
        assert_close(operator @ (solution := operator.solve(v, 0.1)) + 0.1 * solution, v)


@pytest.mark.parametrize("structure", [*EXACT_STRUCTURES, "block", "diagonal", "kfac", "ekfac"])
def test_the_fisher_of_a_sparse_embedding_is_the_identity(structure):
    model, tokens = nn.Embedding(2, 1, sparse=True), torch.arange(2)
    assert_close(compute_dense_fisher(model, tokens, torch.zeros(2, 1), nn.MSELoss(), structure), torch.eye(2))


def masked_cross_entropy(outputs, labels):
    mask = labels != 1
    return (F.cross_entropy(outputs, labels, reduction="none") * mask).sum() / mask.sum()


def build_losses():
    labels, fractions, targets = torch.tensor([0, 1, 2, 2, 1]), torch.rand(5, 3), torch.randn(5, 3)
    class_weights = torch.rand(3)
    return {
        "weighted smoothed cross-entropy": (
            nn.CrossEntropyLoss(class_weights, ignore_index=1, label_smoothing=0.1),
            labels,
        ),
        "soft labels": (nn.CrossEntropyLoss(reduction="sum"), fractions.softmax(1)),
        "masked cross-entropy": (masked_cross_entropy, labels),
        "nll of log_softmax": (lambda z, y: F.nll_loss(z.log_softmax(-1), y, class_weights), labels),
        "nll of log of softmax": (lambda z, y: F.nll_loss(z.softmax(-1).log(), y), labels),
        "kl_div": (lambda z, y: F.kl_div(z.log_softmax(-1), y, reduction="batchmean"), fractions.softmax(1)),
        "bce with logits": (nn.BCEWithLogitsLoss(fractions, pos_weight=3 * class_weights), fractions),
        "bce of sigmoid": (
            lambda z, y: F.binary_cross_entropy(z.sigmoid(), y, class_weights, reduction="sum"),
            fractions,
        ),
        "logsigmoid": (lambda z, y: -F.logsigmoid(z * y.sign()).mean(), targets),
        "weighted mse": (lambda z, y: 3 * F.mse_loss(z, y, weight=fractions), targets),
        "explicit squares": (lambda z, y: ((r := y - z) * r).mean() + (z - y).norm() ** 2, targets),
        "poisson of log rate": (nn.PoissonNLLLoss(full=True), (5 * fractions).round()),
        "poisson of rate": (
            lambda z, y: F.poisson_nll_loss(z.exp(), y, log_input=False, eps=0),
            (5 * fractions).round(),
        ),
        "gaussian nll": (lambda z, y: F.gaussian_nll_loss(z, y, fractions + 0.1, full=True), targets),
        "categorical log_prob": (lambda z, y: -torch.distributions.Categorical(logits=z).log_prob(y).mean(), labels),
        "explicit bce": (
            lambda z, y: -(y * z.sigmoid().log() + (1 - y) * (1 - z.sigmoid() + 1e-14).log()).mean(),
            fractions,
        ),
        "cross-entropy plus mse": (lambda z, y: F.cross_entropy(z, labels) + 0.3 * F.mse_loss(z, y), targets),
    }


@pytest.mark.parametrize("name", list(build_losses()))
def test_the_fisher_matches_gauss_newton_for_every_loss(name):
    (loss_fn, y), model, x = build_losses()[name], build_mlp(2, 3, 3), torch.randn(5, 2)
    assert_close(compute_dense_fisher(model, x, y, loss_fn), compute_gauss_newton(model, loss_fn, x, y))


def test_a_learned_variance_uses_the_gaussian_fisher_information():
    model, x, y = build_mlp(2, 3, 2), torch.randn(5, 2), torch.randn(5)
    outputs, jacobian = compute_jacobian(model, x)
    information = torch.stack([(-outputs[:, 1]).exp(), torch.full((5,), 0.5)], 1).flatten()
    actual = compute_dense_fisher(model, x, y, lambda z, y: F.gaussian_nll_loss(z[:, 0], y, z[:, 1].exp()))
    assert_close(actual, jacobian.T @ information.diag() @ jacobian / 5)


@pytest.mark.parametrize(
    "loss_fn, y",
    [
        (F.cross_entropy, torch.tensor([0, 1, 1])),
        (half_mse_loss, torch.ones(3, 2).double()),
        (lambda z, y: F.binary_cross_entropy_with_logits(z, y, reduction="sum") / len(z), torch.eye(3, 2).double()),
        (lambda z, y: F.poisson_nll_loss(z, y, reduction="sum") / len(z), torch.eye(3, 2).double()),
        (lambda z, y: F.gaussian_nll_loss(z[:, 0], y, z[:, 1].exp()), torch.ones(3).double()),
    ],
)
def test_empirical_and_sampled_fishers_match_their_definitions(loss_fn, y):
    model, x = build_mlp(2, 3, 2), torch.randn(3, 2)
    gradients = [torch.autograd.grad(loss_fn(model(x[[row]]), y[[row]]), model.parameters()) for row in range(3)]
    scores = torch.stack([nn.utils.parameters_to_vector(gradient) for gradient in gradients])
    for structure in EXACT_STRUCTURES:
        assert_close(compute_dense_fisher(model, x, y, loss_fn, structure, "empirical"), scores.T @ scores / 3)
    exact, repeated = (
        compute_dense_fisher(model, x, y, loss_fn),
        [tensor.repeat_interleave(3000, 0) for tensor in (x, y)],
    )
    assert (compute_dense_fisher(model, *repeated, loss_fn, kind="sampled") - exact).norm() < 0.05 * exact.norm()
    assert_close(
        *(compute_dense_fisher(model, x, y, loss_fn, structure, "sampled") for structure in ("dense", "matrix-free"))
    )


@pytest.mark.parametrize("structure", [*EXACT_STRUCTURES, "kfac", "ekfac"])
@pytest.mark.parametrize("loss_fn", [half_mse_loss, nn.MSELoss(reduction="sum"), lambda z, y: (z - y).square().sum()])
def test_uneven_batches_give_the_full_batch_fisher(structure, loss_fn):
    model, x, y = nn.Linear(3, 2), torch.randn(10, 3), torch.randn(10, 2)
    operator = fisher(model, loss_fn, zip(x.split(4), y.split(4), strict=True), structure)
    assert_close(operator.to_dense(), compute_gauss_newton(model, loss_fn, x, y))
    assert operator.rows == 10 and operator.kind == "exact"


@pytest.mark.parametrize("name", ["mlp", "conv1d", "transposed"])
def test_kfac_is_exact_for_one_position(name):
    model = {
        "mlp": build_mlp(3, 4, 2),
        "conv1d": nn.Conv1d(2, 4, 3, groups=2),
        "transposed": nn.ConvTranspose1d(2, 2, 3, bias=False),
    }[name]
    x = torch.randn({"mlp": (1, 3), "conv1d": (1, 2, 3), "transposed": (1, 2, 1)}[name])
    assert_close(
        *(compute_dense_fisher(model, x, model(x).detach(), structure=structure) for structure in ("kfac", "block"))
    )


@pytest.mark.parametrize("structure", ["dense", "sample-space", "kfac", "ekfac"])
@pytest.mark.parametrize("loss_fn", [half_mse_loss, nn.MSELoss(), nn.MSELoss(reduction="sum")])
def test_the_posterior_is_that_of_bayesian_linear_regression(structure, loss_fn):
    model, x, y = nn.Linear(3, 1), torch.randn(12, 3), torch.randn(12, 1)
    design = F.pad(x, (0, 1), value=1)
    precision = design.T @ design / 0.5**2 + 2 * torch.eye(4)
    posterior = fisher(model, loss_fn, zip(x.split(5), y.split(5), strict=True), structure).posterior(2.0, 0.5)
    assert_close(posterior.covariance(), covariance := precision.inverse())
    assert_close(posterior.variance(design), (design @ covariance @ design.T).diag())
    assert posterior.log_determinant() == pytest.approx(precision.logdet().item())
    assert (posterior.sample(1000, seed=0).T.cov() - covariance).norm() < 0.15 * covariance.norm()


@pytest.mark.parametrize("structure", ["dense", "sample-space", "block", "diagonal", "kfac", "ekfac"])
def test_a_float32_posterior_with_little_noise_has_the_variance_of_a_float64_one(structure):
    model, x, variances = build_mlp(1, 50, 50, 1).float(), torch.linspace(-3, 3, 1000).float()[:, None], []
    run_steps(model, torch.optim.Adam(model.parameters(), 0.01), x, (2 * x).sin(), 300)
    gradients = compute_jacobian(model, torch.tensor([[0.0], [4.0]]).float())[1]
    for dtype in (torch.float32, torch.float64):
        operator = fisher(model.to(dtype), nn.MSELoss(), [(x.to(dtype), x.to(dtype).sin())], structure)
        variances.append(operator.posterior(1.0, noise_std=0.03).variance(gradients))
        assert variances[-1].dtype == dtype
    assert_close(*variances, atol=0, rtol=0.01, check_dtype=False)


@pytest.mark.parametrize("structure, memory", [("dense", 0.008), ("sample-space", 0.04)])
def test_a_regression_fisher_stays_in_float32_if_float64_exceeds_the_memory_limit(structure, memory):
    model, x, y = build_mlp(3, 4, 2).float(), torch.randn(32, 3).float(), torch.randn(32, 2).float()
    operator = fisher(model, half_mse_loss, zip(x.split(8), y.split(8), strict=True), structure, memory=memory)
    assert_close(operator.to_dense(), compute_gauss_newton(model, half_mse_loss, x, y))
    with pytest.raises(MemoryError):
        fisher(model.double(), half_mse_loss, [(x.double(), y.double())], structure, memory=memory)


def test_the_linear_operator_and_quadratic_form_match_gauss_newton():
    model, x, y = build_problem("mlp")
    operator, expected = (
        fisher(model, half_mse_loss, [(x, y)], "matrix-free"),
        compute_gauss_newton(model, half_mse_loss, x, y),
    )
    assert_close(torch.from_numpy(eigsh(operator.to_linear_operator(), 2)[0]), torch.linalg.eigvalsh(expected)[-2:])
    v = flatten_parameters(model).requires_grad_()
    (value := operator.quadratic_form(v)).backward()
    assert_close((value, v.grad), (v @ expected @ v, 2 * expected @ v))


def test_the_fisher_of_a_model_that_returns_its_loss_matches_gauss_newton():
    model, x, y = build_problem("mlp")
    model_with_loss = LambdaModule(
        lambda self, x: {"loss": half_mse_loss(self.net(x), y) + penalty(self.net(x).abs().mean())}, net=model
    )
    assert_close(
        fisher(model_with_loss, None, [{"x": x}], "dense").to_dense(), compute_gauss_newton(model, half_mse_loss, x, y)
    )


def test_invalid_arguments_raise_descriptive_errors():
    model, x, y = build_problem("mlp")
    operator = fisher(model, half_mse_loss, [(x, y)], "dense")
    for call, error, message in [
        (lambda: fisher(model, half_mse_loss, []), ValueError, "no batches"),
        (lambda: fisher(model, half_mse_loss, (x, y)), ValueError, "pair"),
        (lambda: fisher(model, half_mse_loss, [(x, y)], "kfak"), ValueError, "choose from"),
        (lambda: fisher(model, nn.L1Loss(), [(x, y)]), UnknownLossError, "Abs"),
        (lambda: fisher(model, half_mse_loss, [(x * torch.nan, y)]), ValueError, "not finite"),
        (lambda: fisher(model, half_mse_loss, [(x * torch.nan, y)], "matrix-free"), ValueError, "not finite"),
        (lambda: fisher(model, None, [x]), ValueError, "return its loss"),
        (lambda: fisher(model, half_mse_loss, [(x, y)], "dense", memory=1e-3), MemoryError, "limit"),
        (lambda: operator @ torch.ones(3), ValueError, "26 numbers"),
        (lambda: operator.solve(torch.ones(26)), ValueError, "singular"),
        (lambda: operator.solve(torch.ones(26), -1), ValueError, "damping is -1"),
        (lambda: operator.posterior(0.0).covariance(), ValueError, "increase prior_precision"),
        (lambda: pickle.dumps(operator), TypeError, "compute the Fisher again"),
        (lambda: pickle.dumps(operator.posterior(1.0)), TypeError, "compute the Fisher again"),
    ]:
        with pytest.raises(error, match=message):
            call()
