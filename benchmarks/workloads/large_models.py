"""A GPT and a ResNet for a GPU, on data that needs no download. This module needs no package but PyTorch."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

# Some source files are generated tables of several megabytes, which would dominate the text.
MAX_FILE_BYTES = 50_000
TEST_BATCH_COUNT = 8

Batch = tuple[Tensor, Tensor]


@dataclass
class Problem:
    """A classification problem whose model and data are on one device."""

    model: nn.Module
    compiled_modules: list[nn.Module]
    """The modules to compile. Identical blocks share one graph, which compiles much faster than the whole model."""
    sample_batch: Callable[[torch.Generator], Batch]
    test_batches: list[Batch]


class TransformerBlock(nn.Module):
    """Pre-normalized causal attention with rotary positions, followed by an MLP."""

    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.projection = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width, False), nn.GELU(), nn.Linear(4 * width, width, False))

    def forward(self, hidden: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        def rotate_pairs(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat([first * cosines - second * sines, first * sines + second * cosines], -1).to(x.dtype)

        projected = self.query_key_value(self.attention_norm(hidden)).unflatten(2, (3, -1, self.head_width))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(
            rotate_pairs(query), rotate_pairs(key), value, is_causal=True
        )
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        outputs: Tensor = hidden + self.mlp(self.mlp_norm(hidden))
        return outputs


class Gpt(nn.Module):
    """Predicts the next byte, with GPT-2's initialization. The logits have one row for each token."""

    def __init__(self, layer_count: int, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, head_width) for _ in range(layer_count))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, False)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                is_residual_output = name.endswith(("projection.weight", "mlp.2.weight"))
                nn.init.normal_(parameter, std=0.02 / (2 * layer_count) ** 0.5 if is_residual_output else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        frequencies = 1e-4 ** (torch.arange(0, self.head_width, 2, device=tokens.device) / self.head_width)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * frequencies
        hidden, cosines, sines = self.embed(tokens), angles.cos(), angles.sin()
        for block in self.blocks:
            hidden = block(hidden, cosines, sines)
        logits: Tensor = self.head(self.norm(hidden))
        return logits.flatten(0, 1)


def read_source_text(byte_count: int) -> Tensor:
    """At most `byte_count` bytes of the Python files that are installed beside PyTorch, in a shuffled file order."""
    paths = sorted(Path(torch.__file__).parents[1].rglob("*.py"))
    random.Random(0).shuffle(paths)
    text = bytearray()
    for path in filter(Path.is_file, paths):
        text += path.read_bytes()[:MAX_FILE_BYTES]
        if len(text) >= byte_count:
            break
    return torch.frombuffer(text, dtype=torch.uint8)[:byte_count]


def create_gpt_problem(device: torch.device, is_tiny: bool) -> Problem:
    """99M parameters and 65,536 tokens a step. The first 5% of the text is held out."""
    batch_size, context_length, byte_count = (8, 32, 200_000) if is_tiny else (64, 1024, 100_000_000)
    text = read_source_text(byte_count).to(device)
    test_text, train_text = text.tensor_split([len(text) // 20])

    def sample_windows(source: Tensor, generator: torch.Generator) -> Batch:
        starts = torch.randint(len(source) - context_length, (batch_size, 1), generator=generator, device=device)
        tokens = source[starts + torch.arange(context_length + 1, device=device)].long()
        return tokens[:, :-1], tokens[:, 1:].flatten()

    with device:
        model = Gpt(2, 32, 16) if is_tiny else Gpt(14, 768, 64)
    generator = torch.Generator(device).manual_seed(0)
    test_batches = [sample_windows(test_text, generator) for _ in range(TEST_BATCH_COUNT)]
    return Problem(model, list(model.blocks), lambda generator: sample_windows(train_text, generator), test_batches)


def create_convolution(fan_in: int, fan_out: int, kernel_size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(fan_in, fan_out, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(fan_out))


class ResidualBlock(nn.Module):
    """Halves the resolution if it changes the width."""

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        stride = 1 if fan_in == fan_out else 2
        self.first, self.second = (
            create_convolution(fan_in, fan_out, 3, stride),
            create_convolution(fan_out, fan_out, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else create_convolution(fan_in, fan_out, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.shortcut(x) + self.second(self.first(x).relu()))


def create_resnet(widths: list[int], class_count: int) -> nn.Sequential:
    blocks = [ResidualBlock(*pair) for pair in pairwise([widths[0], *widths])]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], class_count)
    return nn.Sequential(create_convolution(3, widths[0], 3, 2), nn.ReLU(), *blocks, *head)


def create_resnet_problem(device: torch.device, is_tiny: bool) -> Problem:
    """ResNet-18 on an unlimited stream of images, each a sum of six colored gratings and noise.

    Three gratings are perturbed copies of the class's own. The other three, and all phases, are random.
    """
    batch_size, image_size, class_count = (32, 16, 4) if is_tiny else (512, 64, 1000)
    generator = torch.Generator(device).manual_seed(0)
    # A grating has two spatial frequencies and three color amplitudes.
    class_gratings = torch.randn(class_count, 3, 5, generator=generator, device=device)
    coordinates = torch.arange(image_size, device=device)

    def sample_images(generator: torch.Generator) -> Batch:
        def sample_normal(*shape: int) -> Tensor:
            return torch.randn(batch_size, *shape, generator=generator, device=device)

        labels = torch.randint(class_count, (batch_size,), generator=generator, device=device)
        gratings = torch.cat([class_gratings[labels] + 0.15 * sample_normal(3, 5), sample_normal(3, 5)], 1)
        angles = 0.6 * gratings[:, :, :2, None] * coordinates
        waves = (angles[:, :, 0, :, None] + angles[:, :, 1, None] + 10 * sample_normal(6, 1, 1)).sin()
        images = torch.einsum("bgyx,bgc->byxc", waves, gratings[:, :, 2:]) + sample_normal(image_size, image_size, 3)
        return (images / 2).contiguous().permute(0, 3, 1, 2), labels

    with device:
        model = create_resnet([8, 16] if is_tiny else [64, 64, 128, 128, 256, 256, 512, 512], class_count)
    model.to(memory_format=torch.channels_last)
    return Problem(model, [model], sample_images, [sample_images(generator) for _ in range(TEST_BATCH_COUNT)])
