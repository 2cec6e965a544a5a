"""natgrad.torch against tuned AdamW and Muon, Schedule-Free AdamW and Prodigy, on ten small tasks.

Every optimizer gets one thread and the same batches, and equal steps except in the "half-time" run. That run gives
natgrad half of AdamW's measured time, with a schedule that follows the elapsed time. The figures are medians over the
seeds, and the score is the held-out loss.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

import harness
import torch
from baselines.builtin_optimizers import step_optimizers
from baselines.optimizers import DEFAULT_LEARNING_RATES, compute_learning_rate, create_optimizers, prepare_evaluation
from workloads.suite import TASKS, Task
from workloads.supervised import iterate_batches

LearningRateGrids = Mapping[str, list[float]]
"""The candidate learning rates of each tuned optimizer."""

# Each is the best of two to four learning rates a factor of three apart.
TUNED_LEARNING_RATES = {
    "language": {"adamw": [5e-3], "muon": [1e-2]},
    "convolve": {"adamw": [1e-2], "muon": [1e-2]},
    "small_batch": {"adamw": [1e-2], "muon": [1e-2]},
    "huber": {"adamw": [1e-1], "muon": [3e-2]},
    "triplet": {"adamw": [1e-2], "muon": [1e-2]},
    "vae": {"adamw": [3e-2], "muon": [3e-2]},
    "diffusion": {"adamw": [1e-2], "muon": [1e-2]},
    "recommender": {"adamw": [3e-2]},
    "finetune": {"adamw": [3e-4]},
    "lora": {"adamw": [4e-3]},
}
HALF_TIME = "half-time"
TITLES = {
    "natgrad": "natgrad",
    "adamw": "AdamW",
    "muon": "Muon",
    "schedule-free": "Schedule-Free",
    "prodigy": "Prodigy",
    HALF_TIME: "natgrad in half of AdamW's time",
}
"""The column title of each default config."""
TIMED_OPTIMIZERS = ("natgrad", "adamw")


@dataclass
class Result:
    loss: float
    """On held-out data. NaN counts as infinity."""
    seconds: float
    learning_rate: float


def train_task(task: Task, name: str, learning_rate: float, budget: harness.Budget, seed: int) -> Result:
    torch.manual_seed(seed)
    model, batches = task.create_model(), iterate_batches(task.train, task.batch_size)
    optimizers, start_time = create_optimizers(name, model, None), time.perf_counter()
    for start, end in budget.iterate_steps():
        model.zero_grad()
        torch.autograd.backward(task.compute_loss(model, *next(batches)))
        step_optimizers(optimizers, compute_learning_rate(name, learning_rate, start, end))
    seconds = time.perf_counter() - start_time
    prepare_evaluation(model, optimizers, batches, lambda *batch: task.compute_loss(model, *batch))
    torch.manual_seed(0)
    with torch.no_grad():
        loss = task.compute_loss(model.eval(), *task.test).item()
    return Result(math.inf if math.isnan(loss) else loss, seconds, learning_rate)


def get_optimizer_name(config: str) -> str:
    name = config.partition(":")[0]
    return "natgrad" if name == HALF_TIME else name


def list_learning_rates(config: str, grids: LearningRateGrids) -> list[float]:
    """The config's own rate, or else the optimizer's default or grid. Empty if the task has no tuned rate for it."""
    name, rate = get_optimizer_name(config), config.partition(":")[2]
    if rate or name in DEFAULT_LEARNING_RATES:
        return [float(rate) if rate else DEFAULT_LEARNING_RATES[name]]
    return grids.get(name, [])


def run_configs(
    task: Task, grids: LearningRateGrids, configs: list[str], step_count: int, seed_count: int
) -> dict[str, list[Result]]:
    """Each config's result for each seed. The first seed selects the best of its learning rates."""
    learning_rates = {config: rates for config in configs if (rates := list_learning_rates(config, grids))}
    half_time_configs = [config for config in configs if config.startswith(HALF_TIME)]
    equal_step_configs = [config for config in learning_rates if config not in half_time_configs]
    results: dict[str, list[Result]] = {config: [] for config in configs}

    def run_config(config: str, budget: harness.Budget, seed: int) -> None:
        runs = [train_task(task, get_optimizer_name(config), rate, budget, seed) for rate in learning_rates[config]]
        results[config].append(min(runs, key=lambda run: run.loss))
        learning_rates[config] = [results[config][-1].learning_rate]

    # The warm-up loads the kernels and fills the allocator's caches.
    for name in sorted({*map(get_optimizer_name, configs)} & {*TIMED_OPTIMIZERS}):
        train_task(task, name, list_learning_rates(name, grids)[0], harness.Budget(2), 0)
    for seed in range(seed_count):
        for config in equal_step_configs:
            run_config(config, harness.Budget(step_count), seed)
        for config in () if task.is_pretrained else half_time_configs:
            run_config(config, harness.Budget(step_count, results["adamw"][-1].seconds / 2), seed)
    return results


def format_loss(results: list[Result], is_rate_shown: bool) -> str:
    if not results:
        return ""
    suffix = f" at {results[0].learning_rate:g}" if is_rate_shown else ""
    return f"{median(result.loss for result in results):.4g}{suffix}"


def run_suite(
    description: str | None, tasks: Mapping[str, Callable[[], Task]], grids: Mapping[str, LearningRateGrids]
) -> None:
    """Parses the command line, and prints one row for each selected task."""
    parser = harness.create_parser(description, tasks)
    parser.add_argument(
        "--configs",
        nargs="+",
        default=list(TITLES),
        metavar="NAME[:LEARNING_RATE]",
        help=f"the runs; by default {' '.join(TITLES)}",
    )
    parser.add_argument("--step-factor", type=float, default=1, help="multiplies each task's step count")
    parser.add_argument("--seeds", type=int, default=harness.select_budget(3, 1), help="the number of seeds")
    arguments = parser.parse_args()
    configs: list[str] = arguments.configs
    for config in configs:
        if config.partition(":")[0] not in TITLES and not config.startswith("soap:"):
            parser.error(f"--configs takes {', '.join(TITLES)} and soap:LEARNING_RATE, got {config!r}")
        if config.startswith(HALF_TIME) and "adamw" not in configs:
            parser.error(f"--configs has {config}, which needs adamw too")
    torch.set_num_threads(1)
    timed_configs = [config for config in configs if config.partition(":")[0] in TIMED_OPTIMIZERS]
    time_titles = [f"{TITLES.get(config, config)}, seconds" for config in timed_configs]
    harness.print_header("task", "steps", *(TITLES.get(config, config) for config in configs), *time_titles)
    for name in arguments.only:
        with harness.skip_if_unavailable(name):
            task = tasks[name]()
            step_count = harness.select_budget(max(1, round(arguments.step_factor * task.step_count)), 2)
            results = run_configs(task, grids[name], configs, step_count, arguments.seeds)
            losses = [format_loss(results[config], len(grids[name].get(config, [])) > 1) for config in configs]
            times = [f"{median(result.seconds for result in results[config]):.1f}" for config in timed_configs]
            harness.print_row([name, step_count, *losses, *times])


if __name__ == "__main__":
    run_suite(__doc__, TASKS, TUNED_LEARNING_RATES)
