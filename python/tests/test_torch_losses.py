"""Everyday losses train with no argument, about as well as with AdamW."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, MixtureSameFamily, Normal, kl_divergence
from torch.nn import functional as F
from torch_comparison import build_network, compare_with_adamw, create_adamw, create_linear_decay

from natgrad.torch import NaturalGradient

BATCH_SIZE = 64
STEP_COUNT = 120


def sample_regression():
    x = torch.randn(BATCH_SIZE, 4)
    return x, x[:, :1] * x[:, 1:2] + x[:, 2:3].sin() + 0.1 * torch.randn(BATCH_SIZE, 1)


def sample_classification():
    x, y = sample_regression()
    return x, (y > 0).float()


def wrap_loss(sample_batch, loss_fn):
    def compute_loss(model):
        x, y = sample_batch()
        return loss_fn(model(x), y)

    return compute_loss


def compute_rmse(outputs, y):
    return F.mse_loss(outputs, y).sqrt()


def compute_quantile_loss(outputs, y):
    quantiles, residuals = torch.tensor([0.1, 0.5, 0.9]), y - outputs
    return torch.maximum(quantiles * residuals, (quantiles - 1) * residuals).mean()


def compute_focal_loss(logits, y):
    cross_entropy = F.binary_cross_entropy_with_logits(logits, y, reduction="none")
    return ((1 - (-cross_entropy).exp()) ** 2 * cross_entropy).mean()


def compute_dice_loss(logits, y):
    probabilities = logits.sigmoid()
    return 1 - (2 * (probabilities * y).sum() + 1) / (probabilities.sum() + y.sum() + 1)


def compute_hinge_loss(outputs, y):
    return (1 - (2 * y - 1) * outputs).relu().mean()


def compute_normal_loss(outputs, y):
    return -Normal(outputs[:, :1], F.softplus(outputs[:, 1:]) + 1e-3).log_prob(y).mean()


def compute_mixture_loss(model):
    x = torch.randn(BATCH_SIZE, 4)
    y = (2 + x[:, 0].tanh()) * torch.randn(BATCH_SIZE).sign() + 0.2 * torch.randn(BATCH_SIZE)
    logits, means, scales = model(x).chunk(3, 1)
    return -MixtureSameFamily(Categorical(logits=logits), Normal(means, F.softplus(scales) + 1e-3)).log_prob(y).mean()


def compute_triplet_loss(model):
    """An anchor and its positive share only their first two features."""
    anchors, positives, negatives = torch.randn(3, BATCH_SIZE, 4)
    positives[:, :2] = anchors[:, :2]
    return F.triplet_margin_loss(*(F.normalize(model(x)) for x in (anchors, positives, negatives)), margin=0.5)


def compute_cosine_loss(model):
    x = torch.randn(BATCH_SIZE, 4)
    return F.cosine_embedding_loss(model(x), x * x.roll(1, 1), torch.ones(BATCH_SIZE))


def compute_ctc_loss(model):
    """Each of three labels lasts two frames, and is followed by a silent one."""
    labels = torch.randint(1, 5, (16, 3))
    symbols = torch.stack([labels, labels, torch.zeros_like(labels)], 2).flatten(1).T
    frames = torch.eye(5)[symbols, 1:] + 0.2 * torch.randn(9, 16, 4)
    return F.ctc_loss(model(frames).log_softmax(2), labels, 16 * [9], 16 * [3])


def compute_wasserstein_loss(critic):
    """The critic's loss in WGAN-GP, whose gradient penalty needs a second derivative."""
    real, generated = torch.randn(BATCH_SIZE, 4) + 1, torch.randn(BATCH_SIZE, 4)
    interpolated = real.lerp(generated, torch.rand(BATCH_SIZE, 1)).requires_grad_()
    (gradients,) = torch.autograd.grad(critic(interpolated).sum(), interpolated, create_graph=True)
    return critic(generated).mean() - critic(real).mean() + 10 * (gradients.norm(dim=1) - 1).relu().square().mean()


def build_multitask_model():
    model = nn.ModuleDict({"network": build_network(4, 32, 32, 2)})
    model.log_variances = nn.Parameter(torch.zeros(2))
    return model


def compute_multitask_loss(model):
    """Task weights that are learned as log-variances, as in Kendall et al. (2018)."""
    x, y = sample_regression()
    values, logits = model.network(x).chunk(2, 1)
    labels = torch.bernoulli((3 * x[:, 3:]).sigmoid())
    losses = torch.stack([F.mse_loss(values, y), F.binary_cross_entropy_with_logits(logits, labels)])
    return (losses / model.log_variances.exp() + model.log_variances).sum()


def build_vae():
    return nn.ModuleDict({"encoder": build_network(12, 32, 4), "decoder": build_network(2, 32, 12)})


def compute_vae_loss(model):
    x = torch.bernoulli((4 * torch.randn(BATCH_SIZE, 2).repeat(1, 6)).sigmoid())
    mean, log_std = model.encoder(x).chunk(2, 1)
    posterior = Normal(mean, log_std.exp())
    reconstruction = F.binary_cross_entropy_with_logits(model.decoder(posterior.rsample()), x, reduction="sum")
    return (reconstruction + kl_divergence(posterior, Normal(0, 1)).sum()) / BATCH_SIZE


def build_mixtral():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    router_options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
    config = transformers.MixtralConfig(vocab_size=16, num_hidden_layers=1, **sizes, **router_options)
    return transformers.MixtralForCausalLM(config)


def compute_mixtral_loss(model):
    tokens = (torch.randint(16, (8, 1)) + torch.randint(1, 3, (8, 8)).cumsum(1)) % 16
    outputs = model(tokens, labels=tokens)
    assert outputs.aux_loss.requires_grad
    return outputs.loss


def define_network(output_count):
    return partial(build_network, 4, 32, 32, output_count)


CASES = {
    "l1": (define_network(1), wrap_loss(sample_regression, F.l1_loss)),
    "huber": (define_network(1), wrap_loss(sample_regression, F.huber_loss)),
    "rmse": (define_network(1), wrap_loss(sample_regression, compute_rmse)),
    "quantile": (define_network(3), wrap_loss(sample_regression, compute_quantile_loss)),
    "focal": (define_network(1), wrap_loss(sample_classification, compute_focal_loss)),
    "dice": (define_network(1), wrap_loss(sample_classification, compute_dice_loss)),
    "hinge": (define_network(1), wrap_loss(sample_classification, compute_hinge_loss)),
    "triplet": (define_network(4), compute_triplet_loss),
    "cosine": (define_network(4), compute_cosine_loss),
    "ctc": (define_network(5), compute_ctc_loss),
    "normal-log-prob": (define_network(2), wrap_loss(sample_regression, compute_normal_loss)),
    "mixture": (define_network(9), compute_mixture_loss),
    "wgan": (define_network(1), compute_wasserstein_loss),
    "task-weights": (build_multitask_model, compute_multitask_loss),
    "vae": (build_vae, compute_vae_loss),
    "mixtral-router": (build_mixtral, compute_mixtral_loss),
}


@pytest.mark.parametrize("name", CASES)
def test_loss_trains_as_with_adamw(name):
    compare_with_adamw(*CASES[name], NaturalGradient, STEP_COUNT)


def train_ppo(create_optimizer):
    """Trains on a contextual bandit, and returns the mean squared error of the mean action."""

    def compute_best_action(states):
        return (states[:, :2] - states[:, 2:]).tanh()

    torch.manual_seed(0)
    agent = nn.ModuleDict({name: build_network(4, 32, width) for name, width in (("actor", 2), ("critic", 1))})
    agent.log_std = nn.Parameter(torch.zeros(2))
    optimizer = create_optimizer(agent)
    scheduler = create_linear_decay(optimizer, 40)
    for _ in range(40):
        with torch.no_grad():
            states = torch.randn(256, 4)
            policy = Normal(agent.actor(states), agent.log_std.exp())
            actions = policy.sample()
            old_log_probabilities = policy.log_prob(actions).sum(1)
            returns = 5 + states[:, 0] - (actions - compute_best_action(states)).square().sum(1)
            advantages = returns - agent.critic(states)[:, 0]
            advantages = (advantages - advantages.mean()) / advantages.std()
        for rows in [rows for _ in range(3) for rows in torch.randperm(256).split(128)]:
            policy = Normal(agent.actor(states[rows]), agent.log_std.exp())
            ratios = (policy.log_prob(actions[rows]).sum(1) - old_log_probabilities[rows]).exp()
            surrogate = torch.minimum(ratios * advantages[rows], ratios.clamp(0.8, 1.2) * advantages[rows]).mean()
            value_loss = F.mse_loss(agent.critic(states[rows])[:, 0], returns[rows])
            optimizer.zero_grad()
            (0.5 * value_loss - surrogate - 0.01 * policy.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
        scheduler.step()
    states = torch.randn(2000, 4)
    return F.mse_loss(agent.actor(states), compute_best_action(states)).item()


@pytest.fixture(scope="module")
def adamw_action_error():
    return train_ppo(create_adamw)


@pytest.mark.parametrize("options", [{}, {"unknown_terms": "penalty"}], ids=["default", "penalty"])
def test_ppo_learns_the_best_action(options, adamw_action_error):
    assert train_ppo(partial(NaturalGradient, **options)) <= 1.5 * adamw_action_error < 0.1
