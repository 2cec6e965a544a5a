"""The comparison of `suite` on four tasks that did not guide natgrad's defaults.

AdamW and Muon get the best of three learning rates on the first seed. Tuning natgrad on these tasks would void them.
"""

from workloads.held_out import TASKS

from comparisons.suite import run_suite

LEARNING_RATE_GRIDS = {name: {"adamw": [3e-3, 1e-2, 3e-2], "muon": [3e-3, 1e-2, 3e-2]} for name in TASKS}

if __name__ == "__main__":
    run_suite(__doc__, TASKS, LEARNING_RATE_GRIDS)
