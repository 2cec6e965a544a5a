"""Hugging Face's Trainer, PEFT and Lightning drive the default optimizer on tiny random models."""

import lightning
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch_comparison import (
    assert_matches_adamw,
    build_network,
    copy_parameters,
    count_state_bytes,
    create_adamw,
    create_linear_decay,
)

from natgrad.torch import NaturalGradient


def build_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, initializer_range=0.1, **sizes))


def build_lora():
    return peft.get_peft_model(build_llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear"))


def generate_tokens(row_count, seed):
    """Random walks on a ring of 16 tokens, with steps of 1 or 2."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(16, (row_count, 1), generator=generator)
    return (starts + torch.randint(1, 3, (row_count, 8), generator=generator).cumsum(1)) % 16


def compute_language_loss(model):
    tokens = generate_tokens(256, seed=1)
    return model.eval()(input_ids=tokens, labels=tokens).loss.item()


def run_trainer(model, optimizer, output_directory, step_count, checkpoint=None, **options):
    """Trains with the Trainer's own gradient clipping and linear decay, and returns the model."""
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=step_count,
        per_device_train_batch_size=16,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **{"save_strategy": "no", **options},
    )
    rows = [{"input_ids": row, "labels": row} for row in generate_tokens(1000, seed=0)]
    transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train(checkpoint)
    return model


@pytest.mark.parametrize("build_model", [build_llama, build_lora])
def test_trainer_trains_as_with_adamw(build_model, tmp_path):
    losses = []
    for create_optimizer in (NaturalGradient, create_adamw):
        model = build_model()
        losses.append(compute_language_loss(run_trainer(model, create_optimizer(model), tmp_path, 50)))
    assert_matches_adamw(*losses, compute_language_loss(build_model()))


def test_lora_state_is_at_most_four_times_the_adapter(tmp_path):
    model = build_lora()
    run_trainer(model, optimizer := NaturalGradient(model), tmp_path, 3)
    adapter_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    state_bytes = sum(count_state_bytes(optimizer, parameter) for parameter in model.parameters())
    assert adapter_bytes <= state_bytes <= 4 * adapter_bytes


def test_trainer_resumes_bit_identically(tmp_path):
    model, resumed = build_llama(), build_llama()
    options = {"gradient_accumulation_steps": 2, "warmup_steps": 2, "save_strategy": "steps", "save_steps": 7}
    run_trainer(model, NaturalGradient(model), tmp_path / "first", 12, **options)
    checkpoint = str(tmp_path / "first" / "checkpoint-7")
    run_trainer(resumed, NaturalGradient(resumed), tmp_path / "second", 12, checkpoint, **options)
    assert torch.equal(copy_parameters(resumed), copy_parameters(model))


@pytest.mark.parametrize("use_groups", [False, True], ids=["argument", "groups"])
def test_weight_decay_applies_under_the_trainer(use_groups, tmp_path):
    """A weight decay of 50 shrinks a weight by 0.001 * 50 in one step. The groups exempt the normalization scales."""
    initial, undecayed, decayed = build_llama(), build_llama(), build_llama()
    groups = [
        {"params": [parameter for parameter in decayed.parameters() if parameter.ndim > 1], "weight_decay": 50},
        {"params": [parameter for parameter in decayed.parameters() if parameter.ndim == 1]},
    ]
    optimizer = NaturalGradient(decayed, params=groups) if use_groups else NaturalGradient(decayed, weight_decay=50)
    run_trainer(decayed, optimizer, tmp_path, 1)
    run_trainer(undecayed, NaturalGradient(undecayed), tmp_path, 1)
    for name, weight in initial.named_parameters():
        difference = undecayed.get_parameter(name) - decayed.get_parameter(name)
        shrinkage = ((difference * weight).sum() / weight.square().sum()).item()
        assert shrinkage == pytest.approx(0 if use_groups and weight.ndim == 1 else 0.05, abs=0.005), name


class LightningAutoencoder(lightning.LightningModule):
    """Has no `forward`: its training step calls its parts."""

    def __init__(self, create_optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = build_network(12, 24, 3), build_network(3, 24, 12)
        self.create_optimizer = create_optimizer

    def training_step(self, x):
        return F.mse_loss(self.decoder(self.encoder(x)), x)

    def configure_optimizers(self):
        optimizer = self.create_optimizer(self)
        return [optimizer], [create_linear_decay(optimizer, self.trainer.max_epochs)]


def generate_rows(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(768, 3, generator=generator).repeat(1, 4).cumsum(1).tanh()


def run_lightning(create_optimizer, output_directory, callbacks=(), checkpoint=None):
    """Returns the module after 8 epochs of 12 steps."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=8,
        default_root_dir=output_directory,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = LightningAutoencoder(create_optimizer)
    trainer.fit(module, DataLoader(generate_rows(0).split(64), batch_size=None), ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize("use_averaging", [False, True], ids=["plain", "swa"])
def test_lightning_trains_as_with_adamw(use_averaging, tmp_path):
    modules = []
    for create_optimizer, peak in ((NaturalGradient, 1), (create_adamw, 1e-2)):
        averaging = StochasticWeightAveraging(0.01 * peak, swa_epoch_start=5, annealing_epochs=2)
        modules.append(run_lightning(create_optimizer, tmp_path, [averaging] if use_averaging else []))
    modules.append(LightningAutoencoder(None))
    assert_matches_adamw(*(module.training_step(generate_rows(1)).item() for module in modules))


def test_lightning_resumes_bit_identically(tmp_path):
    module = run_lightning(NaturalGradient, tmp_path, [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    resumed = run_lightning(NaturalGradient, tmp_path, checkpoint=tmp_path / "epoch=4.ckpt")
    assert torch.equal(copy_parameters(resumed), copy_parameters(module))
