"""DDP, FSDP2 and torch.distributed.checkpoint. One `torchrun` launch of this file runs every two-process check."""

import io
import subprocess
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_comparison import assert_matches_adamw, copy_parameters, count_state_bytes, create_adamw

from natgrad.torch import NaturalGradient

RANK_COUNT = 2
PASSED = "passed"


class Classifier(nn.Module):
    """Its odd widths give uneven shards, and the single row of `gate` gives rank 1 an empty one."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(5, 9), nn.Linear(9, 9), nn.Linear(9, 9)
        self.norm, self.gate, self.head = nn.LayerNorm(9), nn.Linear(9, 1), nn.Linear(9, 5)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.head(self.norm(hidden + self.gate(hidden).sigmoid() * self.third(self.second(hidden).tanh())))


def build_model(seed=0):
    torch.manual_seed(seed)
    return Classifier().double()


def build_replicated_model(seed=0):
    return DistributedDataParallel(build_model(seed))


def build_sharded_model(seed=0):
    model, mesh = build_model(seed), init_device_mesh("cpu", (RANK_COUNT,))
    fully_shard([model.second, model.third], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compute_loss(model, step, is_split):
    """The loss on batch number `step`, or on this rank's part of it."""
    x = torch.randn(64, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    x = x.chunk(RANK_COUNT)[distributed.get_rank()] if is_split else x
    return F.cross_entropy(model(x), x.argmax(1))


def run_steps(model, optimizer, steps, is_split=True):
    for step in steps:
        optimizer.zero_grad()
        compute_loss(model, step, is_split).backward()
        optimizer.step()


def gather_from_ranks(value):
    values = [None] * RANK_COUNT
    distributed.all_gather_object(values, value)
    return values


def check_matches_single_process(build_distributed_model, _):
    model, reference = build_distributed_model(), build_model()
    initial_parameters = copy_parameters(reference)
    run_steps(model, NaturalGradient(model), range(20))
    run_steps(reference, NaturalGradient(reference), range(20), is_split=False)
    parameters, expected = copy_parameters(model), copy_parameters(reference)
    assert torch.equal(*gather_from_ranks(parameters))
    relative_difference = (parameters - expected).norm() / (expected - initial_parameters).norm()
    assert relative_difference < 1e-3, relative_difference


def check_nan_on_one_rank_skips_the_step_on_all(build_distributed_model, _):
    model = build_distributed_model()
    run_steps(model, optimizer := NaturalGradient(model), range(3))
    parameters = copy_parameters(model)
    optimizer.zero_grad()
    (compute_loss(model, 3, True) * (torch.nan if distributed.get_rank() == 1 else 1)).backward()
    optimizer.step()
    assert gather_from_ranks(optimizer.last_step.outcome) == RANK_COUNT * ["not-finite"]
    assert torch.equal(copy_parameters(model), parameters)


def check_checkpoint_resumes(build_distributed_model, directory, is_split=True):
    """A run that is saved after 7 steps, and one that loads it, both end as an uninterrupted run does."""
    models = [build_distributed_model(seed) for seed in (0, 0, 1)]
    uninterrupted, saved, resumed = [(model, NaturalGradient(model)) for model in models]
    run_steps(*uninterrupted, range(20), is_split)

    run_steps(*saved, range(7), is_split)
    checkpoint.save(dict(zip(("model", "optimizer"), get_state_dict(*saved), strict=True)), checkpoint_id=directory)
    run_steps(*saved, range(7, 20), is_split)

    state = dict(zip(("model", "optimizer"), get_state_dict(*resumed), strict=True))
    assert resumed[1].param_groups[0]["lr"] == 1
    checkpoint.load(state, checkpoint_id=directory)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    run_steps(*resumed, range(7, 20), is_split)

    expected, *results = map(copy_parameters, models)
    torch.testing.assert_close(results, [expected, expected], atol=0, rtol=0)


def check_rank_0_state_dict_is_whole(_):
    model, resumed, buffer = build_replicated_model(), build_replicated_model(1), io.BytesIO()
    run_steps(model, optimizer := NaturalGradient(model), range(7))
    if distributed.get_rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], buffer)
    model_state, optimizer_state = torch.load(io.BytesIO(gather_from_ranks(buffer.getvalue())[0]), weights_only=True)
    resumed.load_state_dict(model_state)
    (resumed_optimizer := NaturalGradient(resumed)).load_state_dict(optimizer_state)
    run_steps(model, optimizer, range(7, 20))
    run_steps(resumed, resumed_optimizer, range(7, 20))
    assert torch.equal(copy_parameters(resumed), copy_parameters(model))


def check_join_trains_on_uneven_inputs(_):
    """Rank 0 runs out of batches 20 steps before rank 1."""
    modules = []
    for create_optimizer in (NaturalGradient, create_adamw):
        model = build_replicated_model()
        optimizer = create_optimizer(model)
        with model.join():
            run_steps(model, optimizer, range(40 + 20 * distributed.get_rank()))
        assert torch.equal(*gather_from_ranks(copy_parameters(model)))
        modules.append(model.module)
    losses = [sum(compute_loss(m, step, False).item() for step in range(100, 116)) for m in (*modules, build_model())]
    assert_matches_adamw(*losses, tolerance=0.1)


def check_each_state_is_on_one_rank(_):
    model = build_sharded_model()
    run_steps(model, optimizer := NaturalGradient(model), range(3))
    matrices = [layer.weight for layer in (model.first, model.second, model.third, model.head)]
    # A rank may keep a few scalars, such as a step count, for a parameter that it does not own.
    is_owner = torch.tensor(gather_from_ranks([count_state_bytes(optimizer, matrix) > 64 for matrix in matrices]))
    assert (is_owner.sum(0) == 1).all() and is_owner.any(1).all(), is_owner


def check_checkpoint_loads_without_sharding(directory):
    """The checkpoint of a sharded model resumes in a replicated one, and the reverse."""
    builders = [build_sharded_model, build_replicated_model]
    for index, (build_saved, build_resumed) in enumerate([builders, builders[::-1]]):
        saved, resumed = [(model, NaturalGradient(model)) for model in (build_saved(0), build_resumed(1))]
        run_steps(*saved, range(7))
        saved_state, state = (
            dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True)) for run in (saved, resumed)
        )
        checkpoint.save(saved_state, checkpoint_id=directory / str(index))
        checkpoint.load(state, checkpoint_id=directory / str(index))
        set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        for run in (saved, resumed):
            run_steps(*run, range(7, 12))
        torch.testing.assert_close(copy_parameters(resumed[0]), copy_parameters(saved[0]), atol=1e-6, rtol=0)


def check_local_parameters_keep_the_replicas_identical(_):
    model, head = build_replicated_model(), nn.Linear(5, 4 + distributed.get_rank()).double()
    optimizer = NaturalGradient(model, params=[*model.parameters(), *head.parameters()])
    run_steps(nn.Sequential(model, head, nn.ZeroPad1d((0, 1))), optimizer, range(20))
    assert torch.equal(*gather_from_ranks(copy_parameters(model)))
    assert head.weight in optimizer.state


CHECKS = {
    "ddp-local-parameters": check_local_parameters_keep_the_replicas_identical,
    "resharded-checkpoint": check_checkpoint_loads_without_sharding,
    "ddp-matches-single-process": partial(check_matches_single_process, build_replicated_model),
    "ddp-rank-0-state-dict": check_rank_0_state_dict_is_whole,
    "ddp-checkpoint": partial(check_checkpoint_resumes, build_replicated_model),
    "ddp-nan": partial(check_nan_on_one_rank_skips_the_step_on_all, build_replicated_model),
    "ddp-join": check_join_trains_on_uneven_inputs,
    "fsdp-matches-single-process": partial(check_matches_single_process, build_sharded_model),
    "fsdp-state-on-one-rank": check_each_state_is_on_one_rank,
    "fsdp-nan": partial(check_nan_on_one_rank_skips_the_step_on_all, build_sharded_model),
    "fsdp-checkpoint": partial(check_checkpoint_resumes, build_sharded_model),
}


def run_checks(output_directory):
    """Writes each check's outcome on this rank, PASSED or a traceback, to a file."""
    distributed.init_process_group("gloo", timeout=timedelta(seconds=30))
    for name, check in CHECKS.items():
        try:
            check(output_directory / name)
            outcome = PASSED
        except Exception:
            outcome = traceback.format_exc()
        (output_directory / f"{name}-{distributed.get_rank()}.txt").write_text(outcome, encoding="utf-8")
        distributed.barrier()
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Returns the directory of the outcomes, and the standard error of the launch."""
    directory = tmp_path_factory.mktemp("ranks")
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANK_COUNT}", "--rdzv-backend=c10d"]
    arguments = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__, directory]
    return directory, subprocess.run(launcher + arguments, capture_output=True, text=True, timeout=300).stderr


@pytest.mark.parametrize("name", CHECKS)
def test_two_processes(name, launch):
    directory, standard_error = launch
    outcomes = [path.read_text(encoding="utf-8") for path in sorted(directory.glob(f"{name}-?.txt"))]
    if outcomes != RANK_COUNT * [PASSED]:
        pytest.fail("\n".join(outcomes if len(outcomes) == RANK_COUNT else [*outcomes, standard_error]), pytrace=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_checkpoint_resumes_in_one_process(tmp_path):
    check_checkpoint_resumes(build_model, tmp_path, is_split=False)


if __name__ == "__main__":
    run_checks(Path(sys.argv[1]))
