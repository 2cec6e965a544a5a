"""Helpers for the tests that compare NaturalGradient with AdamW through public names only."""

import itertools

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR


def build_network(*widths, activation=nn.GELU):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def create_adamw(model, learning_rate=1e-2):
    return torch.optim.AdamW(model.parameters(), learning_rate, fused=True)


def create_linear_decay(optimizer, step_count):
    return LambdaLR(optimizer, lambda step: 1 - step / step_count)


def train_model(create_model, compute_loss, create_optimizer, step_count, create_scheduler=create_linear_decay, seed=0):
    """Returns the trained model. `compute_loss(model)` draws its own batch from PyTorch's global generator."""
    torch.manual_seed(seed)
    model = create_model()
    optimizer = create_optimizer(model)
    scheduler = create_scheduler and create_scheduler(optimizer, step_count)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(model).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def compute_test_loss(model, compute_loss, batch_count=16):
    """The mean loss over batches that are the same in every call, and that no training run sees."""
    torch.manual_seed(1000)
    return sum(compute_loss(model.eval()).item() for _ in range(batch_count)) / batch_count


def assert_matches_adamw(loss, adamw_loss, initial_loss, tolerance=0.05):
    """`loss` may exceed `adamw_loss` by the fraction `tolerance` of AdamW's improvement on `initial_loss`."""
    improvement = initial_loss - adamw_loss
    assert improvement > 0.1 * abs(initial_loss), f"AdamW only got from {initial_loss:.4g} to {adamw_loss:.4g}"
    assert loss <= adamw_loss + tolerance * improvement, (
        f"from {initial_loss:.4g}, natgrad reached {loss:.4g} and AdamW {adamw_loss:.4g}"
    )


def compare_with_adamw(create_model, compute_loss, create_optimizer, step_count, create_scheduler=create_linear_decay):
    """Trains with both optimizers on the same batches and schedule, and applies `assert_matches_adamw`."""
    models = [
        train_model(create_model, compute_loss, create_optimizer, step_count, create_scheduler),
        train_model(create_model, compute_loss, create_adamw, step_count, create_scheduler),
        train_model(create_model, compute_loss, create_adamw, 0, None),
    ]
    assert_matches_adamw(*(compute_test_loss(model, compute_loss) for model in models))


def copy_parameters(model):
    """One flat vector. A sharded parameter is gathered from all ranks."""
    parameters = [parameter.detach() for parameter in model.parameters()]
    return torch.cat([(p.full_tensor() if hasattr(p, "full_tensor") else p).flatten() for p in parameters])


def count_state_bytes(optimizer, parameter):
    """The size of the tensors that this process holds in `optimizer.state[parameter]`."""
    tensors = [value for value in optimizer.state.get(parameter, {}).values() if isinstance(value, torch.Tensor)]
    return sum((tensor.to_local() if hasattr(tensor, "to_local") else tensor).nbytes for tensor in tensors)
