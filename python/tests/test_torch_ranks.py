"""Tests DistributedDataParallel in two processes. The test launches this file with `torchrun`."""

import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_tools import (
    LambdaModule,
    assert_close,
    build_fixed_optimizer,
    build_mlp,
    build_scalar_linear,
    build_stepper,
    copy_state_tensors,
    flatten_parameters,
    make_column,
    run_step,
    run_steps,
)

from natgrad.torch import NaturalGradient


def assert_identical_across_ranks(tensors):
    gathered = [None, None]
    distributed.all_gather_object(gathered, tensors)
    assert_close(*gathered, atol=0, rtol=0)


def check_matches_single_process(rank):
    x, y = make_column(1, 3), make_column(2, 4)
    model, reference = DistributedDataParallel(build_scalar_linear()), build_scalar_linear()
    run_step(model, optimizer := build_fixed_optimizer(model), x[[rank]], y[[rank]])
    run_step(reference, build_fixed_optimizer(reference), x, y)
    assert_close(
        (flatten_parameters(model), copy_state_tensors(optimizer)[1] * copy_state_tensors(optimizer)[3]),
        (flatten_parameters(reference), make_column(5)),
    )
    x, y = torch.randn(2, 16, 3), torch.randn(2, 16, 1)
    for structure in ("kfac", "sample-space", "dense", "diagonal"):
        reference, module = build_mlp(3, 4, 1), build_mlp(3, 4, 1)
        module.load_state_dict(reference.state_dict())
        optimizer = NaturalGradient(module, structure=structure)
        run_steps(DistributedDataParallel(module), optimizer, x[rank], y[rank], 10)
        run_steps(reference, NaturalGradient(reference, structure=structure), x.flatten(0, 1), y.flatten(0, 1), 10)
        assert_close(flatten_parameters(module), flatten_parameters(reference))


def check_ranks_stay_identical(rank):
    """Covers uneven batches, a layer that one rank skips, and NaN on one rank."""
    for structure in ("kfac", "ekfac", "sample-space", "matrix-free"):
        module = LambdaModule(
            lambda self, x: self.net(self.extra(x) if rank else x), net=build_mlp(3, 4, 3), extra=nn.Linear(3, 3)
        )
        model = DistributedDataParallel(module.float(), find_unused_parameters=True)
        optimizer, generator = NaturalGradient(model, structure=structure), torch.Generator().manual_seed(rank)
        for step_index in range(12):
            x = torch.randn(5 + 2 * rank, 3, generator=generator).float() * (
                torch.nan if (step_index, rank) == (4, 1) else 1
            )
            run_step(model, optimizer, x, x.nan_to_num().argmax(1), F.cross_entropy)
            assert (optimizer.last_step.outcome == "not-finite") == (step_index == 4)
        assert_identical_across_ranks(
            [flatten_parameters(model), *copy_state_tensors(optimizer), optimizer.last_step.damping]
        )


def check_ranks_agree_on_sample_space(rank):
    for unknown_term_rank, expected in [(None, True), (1, False)]:
        stepper = build_stepper(model := DistributedDataParallel(build_mlp(3, 4, 1)))
        loss = F.mse_loss(outputs := model(torch.randn(8, 3)), torch.randn(8, 1))
        (loss + outputs.abs().mean() if rank == unknown_term_rank else loss).backward()
        assert stepper.is_small_least_squares(list(model.parameters())) is expected


def check_join_is_rejected(rank):
    """Rank 1 has no inputs, so a collective operation in rank 0's step would never complete."""
    model, x, y = DistributedDataParallel(build_mlp(3, 4, 1)), torch.randn(8, 3), torch.randn(8, 1)
    optimizer, stepper = NaturalGradient(model, structure="kfac"), build_stepper(model)
    with model.join():
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"join\(\) is not supported"):
                run_step(model, optimizer, x, y)
            assert not stepper.is_small_least_squares(list(model.parameters()))


def test_two_ranks_match_a_single_process_and_stay_identical():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    arguments = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__]
    process = subprocess.run(launcher + arguments, capture_output=True, text=True, timeout=300)
    assert process.stdout.count("rank passed") == 2, process.stderr


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    check_matches_single_process(distributed.get_rank())
    check_ranks_stay_identical(distributed.get_rank())
    check_ranks_agree_on_sample_space(distributed.get_rank())
    check_join_is_rejected(distributed.get_rank())
    distributed.destroy_process_group()
    print("rank passed")
