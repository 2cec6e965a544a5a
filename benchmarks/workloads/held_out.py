"""Four small PyTorch tasks on generated data, of kinds that `suite` lacks. natgrad is not tuned on them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.suite import Task, wrap_loss
from workloads.supervised import Split

TEST_ROW_COUNT = 2000


def split_rows(inputs: Tensor, targets: Tensor) -> tuple[Split, Split]:
    """The training split and the test split."""
    return (inputs[TEST_ROW_COUNT:], targets[TEST_ROW_COUNT:]), (inputs[:TEST_ROW_COUNT], targets[:TEST_ROW_COUNT])


class GruLanguageModel(nn.Module):
    def __init__(self, symbol_count: int) -> None:
        super().__init__()
        self.embed, self.gru = nn.Embedding(symbol_count, 16), nn.GRU(16, 48, batch_first=True)
        self.head = nn.Linear(48, symbol_count)

    def forward(self, symbols: Tensor) -> Tensor:
        logits: Tensor = self.head(self.gru(self.embed(symbols))[0])
        return logits.mT


def create_recurrent() -> Task:
    """A GRU predicts the next symbol, whose distribution depends jointly on the last and the third-last symbols."""
    torch.manual_seed(0)
    transitions, symbols = (3 * torch.randn(16, 16, 16)).softmax(2), torch.randint(16, (22_000, 17))
    for index in range(3, 17):
        symbols[:, index] = transitions[symbols[:, index - 1], symbols[:, index - 3]].multinomial(1)[:, 0]
    splits = split_rows(symbols[:, :-1], symbols[:, 1:])
    return Task(lambda: GruLanguageModel(16), wrap_loss(functional.cross_entropy), *splits, 48, 400)


class GroupNormBlock(nn.Sequential):
    """A pre-activation residual block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)])

    def forward(self, input: Tensor) -> Tensor:
        outputs: Tensor = input + super().forward(input)  # type: ignore[no-untyped-call]
        return outputs


def create_residual() -> Task:
    """A residual network with GroupNorm recognizes which of 20 patterns lies at a random offset in a noisy image."""

    def create_model() -> nn.Module:
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 20)
        return nn.Sequential(nn.Conv2d(2, 16, 4, 2, 1), GroupNormBlock(16), GroupNormBlock(16), *head)

    torch.manual_seed(0)
    patterns, labels = functional.pad(torch.randn(20, 2, 5, 5), (0, 5, 0, 5)), torch.randint(20, (22_000,))
    shifted = torch.stack([patterns.roll((row, column), (2, 3)) for row in range(6) for column in range(6)])
    images = shifted[torch.randint(36, labels.shape), labels] + 0.8 * torch.randn(len(labels), 2, 10, 10)
    return Task(create_model, wrap_loss(functional.cross_entropy), *split_rows(images, labels), 48, 400)


def create_mixture() -> Task:
    """A mixture density network on inputs whose scales span 0.1 to 30, and whose means are not zero."""

    def create_model() -> nn.Module:
        return nn.Sequential(
            nn.Linear(6, 64), nn.LayerNorm(64), nn.ELU(), nn.Linear(64, 64), nn.ELU(), nn.Linear(64, 12)
        )

    def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        logits, means, scales = outputs.chunk(3, 1)
        components = torch.distributions.Normal(means, functional.softplus(scales) + 1e-3, validate_args=False)
        log_densities: Tensor = components.log_prob(targets[:, None])  # type: ignore[no-untyped-call]
        return -(logits.log_softmax(1) + log_densities).logsumexp(1).mean()

    torch.manual_seed(0)
    z = torch.randn(42_000, 6)
    branches = torch.where(torch.rand(len(z)) < z[:, 0].sigmoid(), 2 + z[:, 1] * z[:, 2], (2 * z[:, 3]).sin() - z[:, 4])
    y = branches + (0.1 + 0.3 * z[:, 5].sigmoid()) * torch.randn(len(z))
    x = (z + 1) * torch.tensor([30, 1, 10, 3, 0.1, 0.3])
    return Task(create_model, wrap_loss(compute_loss), *split_rows(x, y), 128, 1200)


class GraphNetwork(nn.Module):
    """Three rounds of message passing by sums. The inputs are adjacency matrices with node features appended."""

    def __init__(self, feature_count: int, width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(feature_count, width), nn.Linear(width, 1)
        self.updates = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(3)
        )

    def forward(self, graphs: Tensor) -> Tensor:
        adjacency, features = graphs.tensor_split([graphs.shape[1]], 2)
        hidden = self.embed(features)
        for update in self.updates:
            hidden = hidden + update(torch.cat([hidden, adjacency @ hidden], 2))
        outputs: Tensor = self.head(hidden)
        return outputs[..., 0]


def create_graph() -> Task:
    """A graph network regresses each node's nonlinear function of its two-hop neighborhood, with an L1 loss."""
    torch.manual_seed(0)
    edges, features = (torch.rand(12_000, 12, 12) < 0.25).triu(1), torch.randn(12_000, 12, 4)
    adjacency = (edges | edges.mT).float()
    messages = (adjacency @ features[..., :2]).tanh() * features[..., 2:]
    y = (adjacency @ messages[..., :1])[..., 0] + messages[..., 1].abs() + 0.1 * torch.randn(12_000, 12)
    splits = split_rows(torch.cat([adjacency, features], 2), y)
    return Task(lambda: GraphNetwork(4, 32), wrap_loss(functional.l1_loss), *splits, 32, 800)


TASKS: dict[str, Callable[[], Task]] = {
    "recurrent": create_recurrent,
    "residual": create_residual,
    "mixture": create_mixture,
    "graph": create_graph,
}
