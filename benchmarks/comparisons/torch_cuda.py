"""natgrad.torch on a CUDA device: agreement with the CPU, and a GPT and a ResNet beside tuned AdamW and Muon.

It needs no download, and no package but PyTorch. The models train under bfloat16 autocast and torch.compile, with the
gradient norm clipped to 1, a 10% warm-up and a linear decay. The columns in milliseconds are means over the second half
of a run. Host synchronizations are those of the optimizer, after its first step.
"""

import copy
import gc
import math
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import mean, median_low
from typing import Any
from unittest import mock

import harness
import torch
from baselines.builtin_optimizers import compute_schedule_factor, create_adamw, create_muon, step_optimizers
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from workloads.large_models import Batch, Problem, create_gpt_problem, create_resnet_problem

from natgrad.torch import NaturalGradient, fisher

TRACED_STRUCTURES = ("dense", "sample-space", "matrix-free", "block", "diagonal", "kfac", "ekfac")
CHECK_STEP_COUNT = 12
MAX_SOLVE_DIFFERENCE = 1e-6
MAX_WHITENING_DIFFERENCE = 0.05
WARMUP_FRACTION = 0.1
BETAS = (0.9, 0.95)
TIME_FRACTIONS = {"adamw": 0.5, "muon": 0.8}
"""The fraction of each baseline's time in which natgrad should reach its loss."""

OPTIMIZERS: dict[str, Callable[[nn.Module], list[Optimizer]]] = {
    "adamw": partial(create_adamw, betas=BETAS),
    "muon": partial(create_muon, betas=BETAS),
    "natgrad": lambda model: [NaturalGradient(model)],
}


@dataclass
class Case:
    create_problem: Callable[[torch.device, bool], Problem]
    step_count: int
    learning_rates: dict[str, list[float]]


CASES = {
    "gpt": Case(create_gpt_problem, 240, {"adamw": [3e-4, 1e-3, 3e-3], "muon": [1e-3, 3e-3, 1e-2], "natgrad": [1]}),
    "resnet": Case(
        create_resnet_problem, 600, {"adamw": [1e-3, 3e-3, 1e-2], "muon": [3e-3, 1e-2, 3e-2], "natgrad": [1]}
    ),
}


@dataclass
class Result:
    loss: float
    seconds: float
    step_milliseconds: float
    optimizer_milliseconds: float
    peak_gigabytes: float
    synchronization_counts: list[int]

    def format_cells(self) -> list[str]:
        counts = self.synchronization_counts[1:] or [0]
        times = self.seconds, self.step_milliseconds, self.optimizer_milliseconds
        return [
            str(len(self.synchronization_counts)),
            *(f"{value:.1f}" for value in times),
            f"{self.peak_gigabytes:.1f}",
            f"{median_low(counts)}, {mean(counts):.2f}, {max(counts)}",
            f"{self.loss:.4f}",
        ]


class MixedLayerModel(nn.Module):
    """Tied embeddings, a grouped convolution, batch normalization, attention and an LSTM."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.convolution = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1, groups=2), nn.BatchNorm1d(4))
        self.attention = nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True)
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.lstm(self.attention(self.convolution(self.embed(tokens).mT).mT))[0][:, -1])
        return outputs


def disable_native_kernels() -> AbstractContextManager[object]:
    """Makes whitening use batched PyTorch calls on the CPU too."""
    return mock.patch("natgrad.torch._whitening.stepper.has_native_kernels", return_value=False)


def compute_update(model: nn.Module, batches: list[Batch], **options: Any) -> Tensor:
    """The change in the parameters after one step on each batch. `options` go to NaturalGradient."""
    initial_parameters = nn.utils.parameters_to_vector(model.parameters())
    optimizer = NaturalGradient(model, **options)
    for inputs, labels in batches:
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(model(inputs), labels))
        optimizer.step()
    return (nn.utils.parameters_to_vector(model.parameters()) - initial_parameters).detach().cpu()


def compute_relative_difference(expected: Tensor, actual: Tensor) -> float:
    return float((expected - actual).norm() / expected.norm())


def check_traced_structure(structure: str, device: torch.device) -> bool:
    torch.manual_seed(0)
    initial_model, x, y = MixedLayerModel().double(), torch.randint(7, (6, 5)), torch.randint(7, (6,))
    vector = torch.randn(sum(parameter.numel() for parameter in initial_model.parameters()))
    # On a GPU, an LSTM's biases go into a fused cell, and so get separate blocks.
    initial_model.lstm.bias_ih_l0.requires_grad_(False)
    initial_model.lstm.bias_hh_l0.requires_grad_(False)
    solutions, updates = [], []
    for target in (torch.device("cpu"), device):
        model, batch = copy.deepcopy(initial_model).to(target), (x.to(target), y.to(target))
        curvature = fisher(model, functional.cross_entropy, [batch], structure, "exact", tolerance=1e-10)
        solutions.append(curvature.solve(vector[: curvature.shape[0]], 0.1).cpu())
        updates.append(
            compute_update(model, [batch] * CHECK_STEP_COUNT, structure=structure, kind="exact", damping=0.1)
        )
    differences = compute_relative_difference(*solutions), compute_relative_difference(*updates)
    is_passed = differences[0] <= MAX_SOLVE_DIFFERENCE
    harness.print_row([structure, *(f"{value:.0e}" for value in differences), "yes" if is_passed else "NO"])
    return is_passed


def check_whitening(device: torch.device) -> bool:
    """Compares faer on the CPU with batched PyTorch calls on `device`."""
    torch.manual_seed(0)
    layers = nn.Linear(6, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)
    model = nn.Sequential(nn.Unflatten(1, (2, 5)), nn.Conv1d(2, 2, 3), nn.Tanh(), nn.Flatten(), *layers).double()
    batches = [(x, x[:, :8].argmax(1)) for x in torch.randn(CHECK_STEP_COUNT, 64, 10).double()]
    expected = compute_update(copy.deepcopy(model), batches, structure="whitening")
    with disable_native_kernels():
        device_batches = [(x.to(device), y.to(device)) for x, y in batches]
        actual = compute_update(model.to(device), device_batches, structure="whitening")
    difference = compute_relative_difference(expected, actual)
    is_passed = difference <= MAX_WHITENING_DIFFERENCE
    harness.print_row(["whitening", "", f"{difference:.0e}", "yes" if is_passed else "NO"])
    return is_passed


def check_against_cpu(device: torch.device, is_tiny: bool) -> list[str]:
    """Returns the structures that raise, or whose results differ from the CPU's by more than their tolerance."""
    harness.print_header(
        "structure", "relative difference from the CPU: a solve", f"{CHECK_STEP_COUNT} steps", "passed"
    )
    failed_structures = []
    for structure in ("whitening", *(["kfac"] if is_tiny else TRACED_STRUCTURES)):
        check = check_whitening if structure == "whitening" else partial(check_traced_structure, structure)
        try:
            is_passed = check(device)
        except Exception:
            # One structure's error must not discard the rest of a run on a GPU. The exit status reports it.
            traceback.print_exc()
            is_passed = False
        if not is_passed:
            failed_structures.append(structure)
    print()
    return failed_structures


class Timeline:
    """Records times in a device's stream, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self.is_cuda = device.type == "cuda"
        self.events: list[Any] = []

    def record_event(self) -> None:
        if self.is_cuda:
            self.events.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            self.events[-1].record()
        else:
            self.events.append(time.perf_counter())

    def read_milliseconds(self) -> list[float]:
        """Waits for the device, and returns each event's time since the first."""
        if not self.is_cuda:
            return [1000 * (event - self.events[0]) for event in self.events]
        torch.cuda.synchronize()
        return [self.events[0].elapsed_time(event) for event in self.events]


@contextmanager
def count_synchronizations(device: torch.device, counts: list[int]) -> Iterator[None]:
    """Appends the block's number of host synchronizations to `counts`, and passes on other warnings."""
    if device.type != "cuda":
        yield
        counts.append(0)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
    counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    for warning in caught:
        if "synchroniz" not in str(warning.message).lower():
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


class Trainer:
    """Trains one compiled model repeatedly, each time from the same weights and on the same batches."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device, self.is_cuda = problem, device, device.type == "cuda"
        self.initial_state = {name: value.to("cpu", copy=True) for name, value in problem.model.state_dict().items()}
        if self.is_cuda:
            for module in problem.compiled_modules:
                module.compile(dynamic=False)

    def compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16) if self.is_cuda else nullcontext():
            return functional.cross_entropy(self.problem.model(inputs).float(), labels)

    def compute_test_loss(self) -> float:
        self.problem.model.eval()
        # Evaluation mode would compile a second graph.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return mean(self.compute_loss(*batch).item() for batch in self.problem.test_batches)

    def train_model(self, optimizer_name: str, learning_rate: float, budget: harness.Budget) -> Result:
        model = self.problem.model.train()
        model.load_state_dict(self.initial_state)
        model.zero_grad()
        gc.collect()
        optimizers = OPTIMIZERS[optimizer_name](model)
        generator, timeline = torch.Generator(self.device).manual_seed(1), Timeline(self.device)
        synchronization_counts: list[int] = []
        if self.is_cuda:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        timeline.record_event()
        for start, end in budget.iterate_steps():
            model.zero_grad()
            torch.autograd.backward(self.compute_loss(*self.problem.sample_batch(generator)))
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            timeline.record_event()
            with count_synchronizations(self.device, synchronization_counts):
                step_optimizers(optimizers, learning_rate * compute_schedule_factor(start, end, WARMUP_FRACTION))
            timeline.record_event()
        times = timeline.read_milliseconds()
        peak_gigabytes = torch.cuda.max_memory_allocated() / 1e9 if self.is_cuda else 0
        # Step i starts at event 2i, and its optimizer runs from event 2i + 1 to event 2i + 2.
        late_events = range(2 * (len(synchronization_counts) // 2), len(times) - 1, 2)
        step_time = mean(times[index + 2] - times[index] for index in late_events)
        optimizer_time = mean(times[index + 2] - times[index + 1] for index in late_events)
        loss = self.compute_test_loss()
        return Result(loss, times[-1] / 1000, step_time, optimizer_time, peak_gigabytes, synchronization_counts)


def compare_optimizers(name: str, trainer: Trainer, learning_rates: dict[str, list[float]], step_count: int) -> None:
    def run_and_print(optimizer_name: str, learning_rate: float, budget: harness.Budget, suffix: str = "") -> Result:
        result = trainer.train_model(optimizer_name, learning_rate, budget)
        harness.print_row([name, optimizer_name + suffix, f"{learning_rate:g}", *result.format_cells()])
        return result

    # The warm-up compiles the model and loads each optimizer's kernels.
    for optimizer_name, rates in learning_rates.items():
        trainer.train_model(optimizer_name, rates[0], harness.Budget(3))
    best_results = {}
    for optimizer_name, rates in learning_rates.items():
        results = [run_and_print(optimizer_name, rate, harness.Budget(step_count)) for rate in rates]
        best_results[optimizer_name] = min(results, key=lambda result: (math.isnan(result.loss), result.loss))
    for baseline, fraction in TIME_FRACTIONS.items():
        if {baseline, "natgrad"} <= best_results.keys():
            budget = harness.Budget(step_count, fraction * best_results[baseline].seconds)
            run_and_print("natgrad", learning_rates["natgrad"][0], budget, f", {fraction:g} of {baseline}'s time")


def parse_configs(configs: list[str]) -> dict[str, list[float]]:
    """The learning rates of each optimizer, from OPTIMIZER[:LEARNING_RATE] strings. A missing rate is 1."""
    learning_rates: dict[str, list[float]] = {}
    for config in configs:
        name, _, rate = config.partition(":")
        if name not in OPTIMIZERS or not (rate or name == "natgrad"):
            raise SystemExit(f"a config must be adamw:RATE, muon:RATE or natgrad[:RATE], got {config!r}")
        learning_rates.setdefault(name, []).append(float(rate or 1))
    return learning_rates


def run_benchmark(names: list[str], configs: list[str], step_factor: float, is_tiny: bool) -> None:
    if not is_tiny and not torch.cuda.is_available():
        raise harness.UnavailableError("PyTorch finds no CUDA device; --tiny runs on the CPU")
    device, selected_rates = torch.device("cpu" if is_tiny else "cuda"), parse_configs(configs)
    harness.print_header("device", "PyTorch")
    harness.print_row(["CPU" if is_tiny else torch.cuda.get_device_name(), torch.__version__])
    print()
    failed_structures = check_against_cpu(device, is_tiny) if "agreement" in names else []
    harness.print_header(
        *("model", "optimizer", "learning rate", "steps", "seconds", "ms per step", "optimizer's ms", "peak GB"),
        *("synchronizations per step: median, mean, max", "held-out loss"),
    )
    torch.backends.cudnn.benchmark = True
    for name in filter(CASES.__contains__, names):
        case = CASES[name]
        step_count = harness.select_budget(max(1, round(step_factor * (50 if is_tiny else case.step_count))), 4)
        default_rates = {key: rates[-1:] if is_tiny else rates for key, rates in case.learning_rates.items()}
        torch.manual_seed(0)
        with disable_native_kernels():
            trainer = Trainer(case.create_problem(device, is_tiny), device)
            compare_optimizers(name, trainer, selected_rates or default_rates, step_count)
    if failed_structures:
        raise SystemExit(f"the comparison of {device} with the CPU failed for {', '.join(failed_structures)}")


def main() -> None:
    parser = harness.create_parser(__doc__, ["agreement", *CASES])
    metavar = "OPTIMIZER[:LEARNING_RATE]"
    parser.add_argument("--configs", nargs="+", default=[], metavar=metavar, help="replaces the default runs")
    parser.add_argument("--step-factor", type=float, default=1, help="multiplies each model's step count")
    parser.add_argument("--tiny", action="store_true", help="run small models on the CPU, in float32 and uncompiled")
    arguments = parser.parse_args()
    if arguments.tiny:
        torch.set_num_threads(1)
    with harness.skip_if_unavailable("torch-cuda"):
        run_benchmark(arguments.only, arguments.configs, arguments.step_factor, arguments.tiny)


if __name__ == "__main__":
    main()
