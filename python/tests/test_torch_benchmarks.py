"""Runs the PyTorch benchmarks that need neither a baseline package nor a download."""

import math
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import harness
import reporting
import run


def run_benchmark(name, *options):
    """Returns each table as a list of rows, and each row as a dictionary by column title."""
    lines = run.run_script(Path(sys.executable), run.find_benchmarks()[name], list(options), is_smoke_run=False)
    tables, skipped = reporting.parse_output(lines)
    assert not skipped
    return [[dict(zip(header, row, strict=True)) for row in rows] for header, *rows in tables]


def test_tiny_gpu_benchmark_trains_both_models_on_the_cpu():
    _, checks, runs = run_benchmark("torch-cuda", "--tiny")
    assert {row["structure"]: row["passed"] for row in checks} == {"whitening": "yes", "kfac": "yes"}
    assert [row["model"] for row in runs] == 5 * ["gpt"] + 5 * ["resnet"]
    chance_losses = {"gpt": math.log(256), "resnet": math.log(4)}
    # The runs with a time budget are not checked, since their step counts vary.
    for row in runs:
        if row["optimizer"] in ("adamw", "muon", "natgrad"):
            assert float(row["held-out loss"]) < 0.9 * chance_losses[row["model"]], row


def test_device_path_takes_at_most_500_operations_at_any_depth():
    [[shallow, deep]] = run_benchmark("torch-operations")
    assert float(shallow["operations per step: mean"]) <= 500
    assert deep["operations per step: mean"] == shallow["operations per step: mean"]
    assert shallow["host reads per step: median"] == deep["host reads per step: median"] == "0"


def test_step_budget_is_divided_evenly():
    assert list(harness.Budget(4).iterate_steps()) == [(0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 1)]


def test_time_budget_omits_the_step_that_would_exceed_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(harness.time, "perf_counter", iter([100, 103, 106, 109]).__next__)
        steps = list(harness.Budget(2, seconds=10).iterate_steps())
    assert steps == [(0, 0.5), pytest.approx((0.3, 0.6)), pytest.approx((0.6, 0.9))]
