"""Checks that optimizer states saved by earlier releases still resume.

Running this file writes the fixtures for the current format version. Never regenerate an earlier version's fixture.
"""

import copy
import itertools
import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch_tools import assert_close, build_mlp, flatten_parameters, run_steps

from natgrad.torch import NaturalGradient

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
# Enough steps to use the saved inverses, and then to recompute them from the saved factors.
RESUMED_STEP_COUNT = 12


def build_model_and_optimizer(structure="auto"):
    """A model with two outputs uses the exact Fisher, so no step depends on PyTorch's random generator."""
    model = build_mlp(2, 3, 2).double()
    return model, NaturalGradient(model, structure=structure)


def get_fixture_path(version, structure):
    return FIXTURE_DIRECTORY / f"torch-optimizer-{version}{'' if structure == 'kfac' else f'-{structure}'}.pt"


def get_current_version():
    return build_model_and_optimizer()[1].state_dict()["state"][0]["run"][0]["format_version"]


STRUCTURES = ("kfac", "whitening")
FIXTURES = [(1, "kfac"), *itertools.product(range(2, get_current_version() + 1), STRUCTURES)]


@pytest.mark.parametrize(("version", "structure"), FIXTURES)
def test_a_saved_state_resumes_in_a_default_optimizer(version, structure):
    saved = torch.load(get_fixture_path(version, structure), weights_only=True)
    model, optimizer = build_model_and_optimizer()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    run_steps(model, optimizer, saved["x"], saved["y"], RESUMED_STEP_COUNT, F.cross_entropy)
    assert_close(flatten_parameters(model), saved["expected"], atol=1e-6, rtol=0)


def test_a_state_with_other_shapes_or_a_newer_version_is_rejected():
    saved = torch.load(get_fixture_path(1, "kfac"), weights_only=True)["optimizer"]
    with pytest.raises(ValueError, match="other shapes"):
        NaturalGradient(build_mlp(2, 4, 2)).load_state_dict(saved)
    saved["natgrad"]["format_version"] = get_current_version() + 1
    with pytest.raises(ValueError, match="later natgrad"):
        build_model_and_optimizer()[1].load_state_dict(saved)


def list_key_paths(value, prefix=""):
    if isinstance(value, str) and value.startswith("{"):
        value = json.loads(value)
    if isinstance(value, dict):
        return {path for key, child in value.items() for path in list_key_paths(child, f"{prefix}/{key}")}
    if isinstance(value, list | tuple):
        return {path for child in value for path in list_key_paths(child, prefix)}
    return {prefix}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_new_state_has_the_keys_of_its_versions_fixture(structure):
    saved = torch.load(get_fixture_path(get_current_version(), structure), weights_only=True)
    model, optimizer = build_model_and_optimizer(structure)
    run_steps(model, optimizer, saved["x"], saved["y"], 10, F.cross_entropy)
    assert list_key_paths(optimizer.state_dict()) == list_key_paths(saved["optimizer"])


def write_fixture(structure):
    torch.manual_seed(0)
    (model, optimizer), x, y = (
        build_model_and_optimizer(structure),
        torch.randn(24, 2).double(),
        torch.randint(2, (24,)),
    )
    run_steps(model, optimizer, x, y, 10, F.cross_entropy)
    saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "x": x, "y": y})
    run_steps(model, optimizer, x, y, RESUMED_STEP_COUNT, F.cross_entropy)
    with open(get_fixture_path(get_current_version(), structure), "xb") as file:
        torch.save(saved | {"expected": flatten_parameters(model)}, file)


if __name__ == "__main__":
    for name in STRUCTURES:
        write_fixture(name)
