"""The default optimizer in everyday loops: ways of calling a model, batch sizes, schedulers and fine-tuning."""

import copy
import re
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ConstantLR, CyclicLR
from torch_comparison import (
    build_network,
    compare_with_adamw,
    compute_test_loss,
    copy_parameters,
    count_state_bytes,
    create_adamw,
    create_linear_decay,
    train_model,
)

from natgrad.torch import NaturalGradient

build_classifier = partial(build_network, 4, 32, 32, 4)


def compute_classification_loss(model):
    x = torch.randn(64, 4)
    return F.cross_entropy(model(x), (x * x.roll(1, 1)).argmax(1))


def run_step(model, optimizer, loss_scale=1.0):
    optimizer.zero_grad()
    (loss_scale * compute_classification_loss(model)).backward()
    optimizer.step()


def test_summary_reports_the_size_of_the_state_tensors():
    torch.manual_seed(0)
    model = build_classifier()
    run_step(model, optimizer := NaturalGradient(model))
    assert optimizer.last_step.outcome == "taken"
    last_line = optimizer.summary().splitlines()[-1]
    assert (match := re.fullmatch(r"whitening: ([\d.]+) MB, ([\d.]+) times the trained parameters", last_line))
    state_bytes = sum(count_state_bytes(optimizer, parameter) for parameter in model.parameters())
    assert float(match[1]) == pytest.approx(state_bytes / 1e6, abs=0.001, rel=0.05)
    assert float(match[2]) == pytest.approx(state_bytes / copy_parameters(model).nbytes, rel=0.05)


def test_nan_batch_is_skipped_and_the_next_step_is_finite():
    torch.manual_seed(0)
    model = build_classifier()
    optimizer = NaturalGradient(model)
    for _ in range(5):
        run_step(model, optimizer)
    parameters = copy_parameters(model)
    with pytest.warns(RuntimeWarning):
        run_step(model, optimizer, torch.nan)
        assert optimizer.last_step.outcome == "not-finite"
    assert torch.equal(copy_parameters(model), parameters)
    run_step(model, optimizer)
    assert optimizer.last_step.outcome == "taken"
    assert 0 < (copy_parameters(model) - parameters).norm() < parameters.norm()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = build_network(12, 24, 3), build_network(3, 24, 12)

    def reconstruct(self, x):
        return self.decoder(self.encoder(x))

    def forward(self, x):
        return self.reconstruct(x)


def compute_reconstruction_loss(model, call_model):
    x = torch.randn(64, 3).repeat(1, 4).cumsum(1).tanh() + 0.1 * torch.randn(64, 12)
    return F.mse_loss(call_model(model, x), x)


CALLS = {
    "method": lambda model, x: model.reconstruct(x),
    "forward": lambda model, x: model.forward(x),
    "parts": lambda model, x: model.decoder(model.encoder(x)),
}


@pytest.mark.parametrize("call", CALLS)
def test_any_way_of_calling_the_model_trains_alike(call):
    direct_loss = partial(compute_reconstruction_loss, call_model=lambda model, x: model(x))
    indirect_loss = partial(compute_reconstruction_loss, call_model=CALLS[call])
    direct, indirect = (train_model(Autoencoder, loss, NaturalGradient, 60) for loss in (direct_loss, indirect_loss))
    assert compute_test_loss(indirect, direct_loss) == pytest.approx(compute_test_loss(direct, direct_loss), rel=0.1)


def test_loss_from_a_method_trains_as_with_adamw():
    compute_loss = partial(compute_reconstruction_loss, call_model=CALLS["method"])
    compare_with_adamw(Autoencoder, compute_loss, NaturalGradient, 120)


def test_compiled_model_trains_with_the_optimizer_of_the_original():
    get_compiled_model = cache(partial(torch.compile, backend="aot_eager"))
    compare_with_adamw(
        build_classifier, lambda model: compute_classification_loss(get_compiled_model(model)), NaturalGradient, 120
    )


@cache
def generate_images():
    """Ten overlapping classes of four clusters each, with 196 correlated and mostly zero pixels."""
    generator = torch.Generator().manual_seed(0)
    centers, clusters = torch.randn(40, 16, generator=generator), torch.randint(40, (30_000,), generator=generator)
    latents = centers[clusters] + torch.randn(len(clusters), 16, generator=generator)
    pixels = latents @ torch.randn(16, 196, generator=generator) / 8 + 0.05 * torch.randn(
        30_000, 196, generator=generator
    )
    return pixels.clamp(0, 1), clusters % 10


@cache
def train_image_classifier(create_optimizer, batch_size, step_count, create_scheduler=create_linear_decay):
    """Returns the test loss of a 196-48-10 ReLU network."""
    images, labels = generate_images()

    def compute_loss(model):
        rows = torch.randint(4000, len(images), (batch_size,))
        return F.cross_entropy(model(images[rows]), labels[rows])

    create_model = partial(build_network, 196, 48, 10, activation=nn.ReLU)
    model = train_model(create_model, compute_loss, create_optimizer, step_count, create_scheduler)
    return F.cross_entropy(model(images[:4000]), labels[:4000]).item()


@pytest.mark.parametrize(
    ("create_scheduler", "max_ratio"), [(create_linear_decay, 1.1), (None, 1.3)], ids=["decay", "no-scheduler"]
)
def test_long_run_in_batches_of_8_matches_adamw(create_scheduler, max_ratio):
    loss = train_image_classifier(NaturalGradient, 8, 3000, create_scheduler)
    assert loss <= max_ratio * train_image_classifier(create_adamw, 8, 3000)


def test_batches_smaller_and_larger_than_the_input_width_train_alike():
    losses = [train_image_classifier(NaturalGradient, batch_size, 200) for batch_size in (192, 208)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert max(losses) <= 1.05 * train_image_classifier(create_adamw, 192, 200)


def create_cyclic_scheduler(optimizer, step_count):
    peak = optimizer.defaults["lr"]
    return CyclicLR(optimizer, 0.01 * peak, peak, step_size_up=step_count // 4)


def create_constant_warmup(optimizer, _):
    return ConstantLR(optimizer, 0.01, 20)


@pytest.mark.parametrize("create_scheduler", [create_cyclic_scheduler, create_constant_warmup])
def test_scheduler_may_start_at_a_hundredth_of_its_peak(create_scheduler):
    compare_with_adamw(build_classifier, compute_classification_loss, NaturalGradient, 120, create_scheduler)


def test_one_group_may_have_a_small_learning_rate():
    def create_optimizer(model):
        groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[1:].parameters()}]
        return NaturalGradient(model, params=groups)

    def compute_first_updates(create_optimizer):
        initial, trained = (
            train_model(build_classifier, compute_classification_loss, create_optimizer, step_count, None)
            for step_count in (0, 1)
        )
        return [(trained[index].weight - initial[index].weight).norm().item() for index in (0, 2)]

    first, second = compute_first_updates(NaturalGradient)
    assert compute_first_updates(create_optimizer) == pytest.approx([0.01 * first, second], rel=0.05)
    model = train_model(build_classifier, compute_classification_loss, create_optimizer, 120, None)
    assert compute_test_loss(model, compute_classification_loss) < 0.5


def test_adamw_learning_rate_in_all_groups_is_an_error():
    with pytest.raises(ValueError, match=r"lr.*0\.001"):
        train_model(build_classifier, compute_classification_loss, partial(NaturalGradient, lr=1e-3), 50, None)


class Encoder(nn.Module):
    """A post-normalized transformer with BERT's initialization, which classifies its first position."""

    def __init__(self):
        super().__init__()
        layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True) for _ in range(2)]
        self.body, self.head = nn.Sequential(nn.Embedding(512, 32), nn.LayerNorm(32), *layers), nn.Linear(32, 8)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens):
        return self.head(self.body(tokens)[:, 0])


def sample_topics(row_count, generator=None):
    """Rows of six tokens, and for each of eight topics whether a row has one of its 64 tokens."""
    tokens = torch.randint(512, (row_count, 6), generator=generator)
    return tokens, F.one_hot(tokens % 8, 8).amax(1)


@pytest.fixture(scope="module")
def pretrained_encoder():
    def compute_loss(model):
        tokens, topics = sample_topics(64)
        return F.binary_cross_entropy_with_logits(model(tokens), topics.float())

    return train_model(Encoder, compute_loss, partial(create_adamw, learning_rate=5e-3), 600)


@pytest.mark.parametrize("seed", range(3))
def test_fine_tuning_keeps_the_pretrained_features(pretrained_encoder, seed):
    """The 64 training rows lack half of the tokens, so the test rows need the pretrained weights."""
    tokens, topics = sample_topics(1064, torch.Generator().manual_seed(seed))

    def create_model():
        model = copy.deepcopy(pretrained_encoder)
        model.head = nn.Linear(32, 2)
        return model

    def compute_loss(model):
        rows = torch.randint(64, (16,))
        return F.cross_entropy(model(tokens[rows]), topics[rows, seed])

    loss, adamw_loss = (
        F.cross_entropy(train_model(create_model, compute_loss, create, 80, seed=seed)(tokens[64:]), topics[64:, seed])
        for create in (NaturalGradient, partial(create_adamw, learning_rate=3e-3))
    )
    assert adamw_loss < 0.05
    assert loss <= adamw_loss + 0.1
