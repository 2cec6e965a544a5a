"""Checks that the private PyTorch names in `_compat.py` exist, and that no other file uses any."""

import ast
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch

from natgrad.torch import _compat

COMPAT_PATH = Path(_compat.__file__)
NAMED_TUPLE_ATTRIBUTES = {"_asdict", "_fields", "_make", "_replace"}
# Accelerate sets this attribute on a model.
THIRD_PARTY_ATTRIBUTES = {"_original_forward"}
# For each type of autograd node, the names that the package passes to `get_saved` or `get_optional_saved`.
SAVED_NAMES = {
    "AddBackward0": "alpha",
    "AddmmBackward0": "alpha beta mat1 mat2",
    "BinaryCrossEntropyBackward0": "reduction self target weight",
    "BinaryCrossEntropyWithLogitsBackward0": "pos_weight reduction self target weight",
    "BmmBackward0": "mat2 self",
    "ConvolutionBackward0": "dilation groups input padding stride transposed",
    "CudnnBatchNormBackward0": "epsilon input running_mean running_var training",
    "DivBackward0": "self",
    "DotBackward0": "self",
    "EmbeddingBackward0": "indices padding_idx scale_grad_by_freq",
    "ExpBackward0": "result",
    "LinalgVectorNormBackward0": "ord self",
    "LogBackward0": "self",
    "LogSigmoidBackward0": "self",
    "LogSoftmaxBackward0": "dim result",
    "LogsumexpBackward0": "dim keepdim result self",
    "MmBackward0": "mat2 self",
    "MseLossBackward0": "reduction self target",
    "MulBackward0": "other self",
    "MvBackward0": "self",
    "NativeBatchNormBackward0": "eps input running_mean running_var training",
    "NativeGroupNormBackward0": "group input result1 result2",
    "NativeLayerNormBackward0": "input result1 result2",
    "PermuteBackward0": "dims",
    "PowBackward0": "exponent self",
    "SelectBackward0": "index",
    "SigmoidBackward0": "result",
    "SliceBackward0": "start",
    "SoftmaxBackward0": "dim result",
    "TransposeBackward0": "dim0 dim1",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def list_syntax_nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def find_private_names(path):
    """Finds private imports from PyTorch, and private attributes that the file does not define, also as strings."""
    used, defined = set(), NAMED_TUPLE_ATTRIBUTES | THIRD_PARTY_ATTRIBUTES
    for node in list_syntax_nodes(path):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()) | ast.FunctionDef(name=name):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Constant(value=str(name)) if name.isidentifier():
                used.add(name)
            case ast.Import(names=aliases):
                used.update(
                    part for alias in aliases if alias.name.startswith("torch") for part in alias.name.split(".")
                )
            case ast.ImportFrom(module=str(module), names=aliases) if module.startswith("torch"):
                used.update(module.split("."), (alias.name for alias in aliases))
    return set(filter(is_private, used - defined))


def test_only_compat_uses_private_names():
    paths = set(COMPAT_PATH.parent.rglob("*.py")) - {COMPAT_PATH}
    assert {path.name: names for path in paths if (names := find_private_names(path))} == {}


def test_the_private_names_exist(monkeypatch):
    tensor, module = torch.ones(1, requires_grad=True).exp(), nn.Linear(1, 1)
    owners = [
        *(torch, torch._C, torch._C._autograd, torch.utils, _python_dispatch, torch.ops.aten.add.Tensor),
        torch.nn.parallel.distributed,
        *(tensor, tensor.grad_fn, module, torch.compile(module, backend="eager"), DistributedDataParallel),
    ]
    # An instance of DistributedDataParallel needs a process group, so its base class is checked instead.
    monkeypatch.setattr(Joinable, "__abstractmethods__", frozenset())
    names = find_private_names(COMPAT_PATH) - {"_saved_"}
    assert {name for name in names if not any(hasattr(owner, name) for owner in [*owners, Joinable()])} == set()


def test_the_saved_attributes_of_autograd_nodes_exist():
    for type_name, names in SAVED_NAMES.items():
        assert {f"_saved_{name}" for name in names.split()} <= set(dir(getattr(torch._C._functions, type_name))), (
            type_name
        )
    used_names = {
        node.args[1].value
        for path in COMPAT_PATH.parent.rglob("*.py")
        for node in list_syntax_nodes(path)
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", None) in ("get_saved", "get_optional_saved")
        and isinstance(node.args[1], ast.Constant)
    }
    assert used_names and used_names <= set(" ".join(SAVED_NAMES.values()).split())
