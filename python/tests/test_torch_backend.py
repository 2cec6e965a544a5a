"""Compares the PyTorch backend with the faer backend, and runs its device code path on the CPU."""

import json
import subprocess

import pytest
import torch
from torch import nn
from torch_tools import assert_close, build_mlp, flatten_parameters, run_steps

from natgrad.torch import NaturalGradient, _backend, fisher

pytestmark = pytest.mark.usefixtures("float64_default")


def test_every_structure_matches_the_faer_backend(repository_root):
    """The `structures` example prints a network, and each structure's product, solution and diagonal."""
    command = ["cargo", "run", "--quiet", "--example", "structures"]
    reference = json.loads(subprocess.run(command, cwd=repository_root, capture_output=True, check=True).stdout)

    def flatten_blocks(blocks):
        return torch.cat([part.flatten() for block in map(torch.tensor, blocks) for part in (block[:-1].T, block[-1])])

    model, batches = build_mlp(3, 4, 3), [(torch.tensor(reference["inputs"]), torch.tensor(reference["labels"]))]
    nn.utils.vector_to_parameters(vector := flatten_blocks(reference["parameters"]), model.parameters())
    assert len(reference["structures"]) == 8
    for structure, expected in reference["structures"].items():
        operator = fisher(model, nn.CrossEntropyLoss(), batches, structure, "exact", tolerance=1e-10)
        results = {
            "product": operator @ vector,
            "solution": operator.solve(vector, 0.1),
            "diagonal": operator.diagonal(),
        }
        assert_close(results, {name: flatten_blocks(blocks) for name, blocks in expected.items()})


@pytest.mark.parametrize("structure", ["kfac", "ekfac", "dense", "sample-space"])
def test_device_scalars_give_the_same_steps_with_at_most_two_reads_per_step(monkeypatch, structure):
    """The number of device-to-host reads does not grow with the model's depth."""
    reads = []

    class DeviceScalarBackend(_backend.TorchBackend):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.keeps_scalars_on_device = True

        def read(self, scalars):
            reads.append(scalars)
            return super().read(scalars)

    def train_mlp(*widths):
        torch.manual_seed(0)
        model, x, y = build_mlp(*widths), torch.randn(16, 2), torch.randn(16, 1)
        run_steps(model, NaturalGradient(model, structure=structure), x, y, 12)
        return flatten_parameters(model)

    host_parameters = train_mlp(2, 3, 1)
    monkeypatch.setattr("natgrad.torch._curvature.stepper.TorchBackend", DeviceScalarBackend)
    assert_close(train_mlp(2, 3, 1), host_parameters)
    train_mlp(2, 3, 3, 3, 3, 1)
    assert 24 <= len(reads) <= 48
