"""Encodes the optimizer's state as tensors and plain values, in a format that every later release must load.

`state_dict()["state"]` has an entry for each trained parameter, with these keys:

    "format_version"  so that no entry is empty, which `torch.distributed.checkpoint` would drop.
    "whitening"       its tensors by name. Under FSDP2, only the rank that owns the parameter has this key.
    "run"             all that belongs to no single parameter. Only the first entry has it. Version 1 kept it under
                      `state_dict()["natgrad"]`.

The last two are tuples, and each is empty or holds one dictionary. A distributed checkpoint loads a tuple whole, but
it would load a dictionary only if a new optimizer already had its keys and shapes, which the first step determines.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.parameter import is_lazy

from natgrad import _native
from natgrad.torch._curvature.setup import Setup
from natgrad.torch._curvature.stepper import CoreOptimizer, FisherState, LossScaleState
from natgrad.torch._layers.layout import ParameterBlock
from natgrad.torch._learning_rate import LearningRateMonitor
from natgrad.torch._settings import Settings
from natgrad.torch._whitening.sharding import Sharding
from natgrad.torch._whitening.stack import Block
from natgrad.torch._whitening.stepper import BlockStates, WhiteningStepper

Record = TypeVar("Record")

_FORMAT_VERSION = 2
# For each saved type, its keys and the fields that hold their values. The keys are the format, and never change.
_FIELDS_BY_KEY: dict[Callable[..., Any], dict[str, str]] = {
    Settings: {
        "structure": "structure",
        "kind": "kind",
        "rule": "rule",
        "damping": "damping",
        "kl_limit": "kl_limit",
        "momentum": "momentum",
        "refresh_every": "refresh_every",
        "memory": "memory",
        "seed": "seed",
    },
    LossScaleState: {"steps": "step_count", "variance": "variance", "largest_variance": "max_variance"},
    LearningRateMonitor: {
        "peak": "peak_lr",
        "steps": "step_count",
        "steps_since_peak": "steps_since_peak",
        "is_scheduled": "is_scheduled",
        "unscheduled_steps": "unscheduled_step_count",
    },
    Setup: {"structure": "structure", "kind": "kind", "pieces": "blocks", "work": "forward_flops"},
    ParameterBlock: {
        "weight": "weight",
        "form": "form",
        "bias": "bias",
        "is_transposed": "is_transposed",
        "group": "group",
        "groups": "group_count",
        "is_flat": "is_flat",
        "tiles": "tile_counts",
    },
}


def _encode_record(record: object) -> dict[str, Any]:
    return {key: getattr(record, field) for key, field in _FIELDS_BY_KEY[type(record)].items()}


def _decode_record(record_type: Callable[..., Record], saved: Mapping[str, Any]) -> Record:
    return record_type(**{field: saved[key] for key, field in _FIELDS_BY_KEY[record_type].items()})


def encode_state(
    parameters: Sequence[Tensor],
    settings: Settings,
    lr_monitor: LearningRateMonitor,
    fisher: FisherState | None,
    whitening: WhiteningStepper | None,
) -> dict[int, dict[str, Any]]:
    """Returns the entries of `state_dict()["state"]`. The tensors of whitening are copies on the CPU."""
    run = {
        "format_version": _FORMAT_VERSION,
        "settings": _encode_record(settings),
        "rates": _encode_record(lr_monitor),
        "shapes": _list_shapes(parameters) if lr_monitor.step_count or (fisher and fisher.core) else None,
        "fisher": fisher and _encode_fisher(fisher),
        "whitening": whitening and _encode_whitening(whitening),
    }
    block_states, sharding = whitening.get_block_states() if whitening else {}, Sharding.detect(parameters)
    entries: dict[int, dict[str, Any]] = {}
    for index, parameter in enumerate(parameters):
        if index in block_states or parameter.requires_grad:
            entries[index] = {"format_version": _FORMAT_VERSION}
        if index in block_states:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in block_states[index].items()}
            entries[index]["whitening"] = (tensors,)
        elif parameter.requires_grad and (sharding is None or sharding.is_owner(index)):
            entries[index]["whitening"] = ()
    first_index = next((index for index, parameter in enumerate(parameters) if parameter.requires_grad), 0)
    entries.setdefault(first_index, {})["run"] = (run,)
    return entries


def _encode_fisher(state: FisherState) -> dict[str, Any]:
    core = state.core
    return {
        "history": _encode_record(state.loss_scale),
        "observed": list(state.last_update_steps.items()),
        "setup": core and _encode_record(core.setup) | {"pieces": tuple(map(_encode_record, core.setup.blocks))},
        "core": core and core.native.state(),
    }


def _encode_whitening(stepper: WhiteningStepper) -> dict[str, Any]:
    return {
        "controller": stepper.controller.to_json(),
        "forward_cost": stepper.forward_cost,
        "blocks": [
            {"parameter": block.parameter_index, "tilings": block.tilings, "is_local": block.is_local}
            for block in stepper.blocks
        ],
    }


@dataclass(frozen=True)
class SavedState:
    """A `state_dict` of any version, checked against the parameters that it is loaded for."""

    _run: Mapping[str, Any]
    _block_states: BlockStates
    _parameters: Sequence[Tensor]

    @classmethod
    def parse(cls, state_dict: Mapping[str, Any], parameters: Sequence[Tensor]) -> "SavedState":
        entries = state_dict.get("state", {})
        runs = (run for entry in entries.values() for run in entry.get("run", ()))
        if (run := state_dict.get("natgrad") or next(runs, None)) is None:
            raise ValueError("the state is another optimizer's: load only the model's weights, and start afresh")
        if run["format_version"] > _FORMAT_VERSION:
            raise ValueError("the state was saved by a later natgrad: upgrade it")
        if run["format_version"] == 1:
            run = run | {"fisher": run, "whitening": None}
        if run["shapes"] not in (None, _list_shapes(parameters)):
            raise ValueError("the state is for parameters of other shapes: build the same model and groups")
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        block_states = {index: x for index, key in enumerate(keys) for x in entries.get(key, {}).get("whitening", ())}
        sharding = Sharding.detect(parameters)
        for index in (block["parameter"] for block in (run["whitening"] or {"blocks": ()})["blocks"]):
            if index not in block_states and (sharding is None or sharding.is_owner(index)):
                raise ValueError(
                    f"the state lacks the tensors of parameter {index}. Under FSDP2 each rank holds a part of it: "
                    "save it with torch.distributed.checkpoint, without full_state_dict=True"
                )
        return cls(run, block_states, parameters)

    @property
    def settings(self) -> Settings:
        return _decode_record(Settings, self._run["settings"])

    @property
    def has_whitening(self) -> bool:
        return self._run["whitening"] is not None

    def decode_lr_monitor(self) -> LearningRateMonitor:
        return _decode_record(LearningRateMonitor, self._run["rates"])

    def decode_fisher(self) -> FisherState | None:
        if (saved := self._run["fisher"]) is None:
            return None
        core = None
        if saved["setup"]:
            blocks = tuple(_decode_record(ParameterBlock, block) for block in saved["setup"]["pieces"])
            setup = _decode_record(Setup, saved["setup"] | {"pieces": blocks})
            core = CoreOptimizer(self.settings, setup, self._parameters)
            core.restore(*saved["core"])
        return FisherState(
            self.settings, _decode_record(LossScaleState, saved["history"]), dict(saved["observed"]), core
        )

    def restore_whitening(self, stepper: WhiteningStepper) -> None:
        saved = self._run["whitening"]
        stepper.settings, stepper.forward_cost = self.settings, saved["forward_cost"]
        stepper.controller = _native.WhiteningController.from_json(saved["controller"])
        blocks = [
            Block(index, block["parameter"], tuple(map(tuple, block["tilings"])), block["is_local"])
            for index, block in enumerate(saved["blocks"])
        ]
        stepper.load_blocks(self._parameters, blocks, self._block_states)


def _list_shapes(parameters: Sequence[Tensor]) -> list[list[int] | None]:
    return [None if is_lazy(parameter) else list(parameter.shape) for parameter in parameters]
