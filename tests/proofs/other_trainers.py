"""Trains under another library's loop, with PyTorch's CTC loss and then with ours.

Start it with torchrun: `other_trainers.py TRAINER FOLDER PRECISION`. Ranks write FOLDER/RANK.pt.
"""

import sys
from pathlib import Path

import test_wav2vec2_training as wav2vec2
import torch
import torch.distributed as dist
from torch.nn import functional

import xbackend as xb

CLASSES, FRAMES = 6, 20


def corpus():
    generator = torch.Generator().manual_seed(0)
    examples = []
    for index in range(24):
        y = torch.randint(1, CLASSES, (4,), generator=generator)
        y[2 + index % 3 :] = -100
        x = torch.randn(FRAMES, 8, generator=generator)
        examples.append({"x": x, "x_len": FRAMES - index % 5, "y": y})
    return examples


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, CLASSES)
    )


def pytorchs_loss(logits, batch):
    log_probs, y = logits.float().log_softmax(2).transpose(0, 1), batch["y"]
    return functional.ctc_loss(
        log_probs, y, batch["x_len"], (y > 0).sum(1), reduction="none"
    ).mean()


def our_loss(logits, batch):
    return xb.ctc_loss(logits, batch["y"], batch["x_len"], ignore_id=-100)


def lightning(model, is_ours, precision):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = (our_loss if is_ours else pytorchs_loss)(self.model(batch["x"]), batch)
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.02)

    module, losses = Module(), []
    module.model = model
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", precision=precision, max_epochs=2,
        barebones=True,
    )  # fmt: skip
    trainer.fit(module, torch.utils.data.DataLoader(corpus(), batch_size=4))
    return losses


def accelerate(model, is_ours, precision):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=3)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    loader = torch.utils.data.DataLoader(corpus(), batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = (our_loss if is_ours else pytorchs_loss)(model(batch["x"]), batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def fsdp(model, is_ours, precision):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    policy = MixedPrecisionPolicy(getattr(torch, precision), torch.float32)
    for module in (model[0], model[2], model):
        fully_shard(module, mp_policy=policy)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    for batch in torch.utils.data.DataLoader(corpus()[dist.get_rank() :: 2], batch_size=2):
        loss = (our_loss if is_ours else pytorchs_loss)(model(batch["x"]), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def transformers(model, is_ours, precision):
    from transformers import Trainer, TrainingArguments

    if is_ours:
        xb.dropin.install(torch=True)
    arguments = TrainingArguments(
        sys.argv[2], use_cpu=True, ddp_backend="gloo", bf16=precision == "bfloat16", optim="sgd",
        learning_rate=0.02, per_device_train_batch_size=2, num_train_epochs=1, logging_steps=1,
        remove_unused_columns=False, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = Trainer(model, arguments, wav2vec2.collate, wav2vec2.corpus(24))
    trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def weights_of(model):
    whole = (getattr(each, "full_tensor", each.detach)() for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def train(trainer, is_ours, precision):
    """Return the losses of the steps, and how far each weight moved."""
    model = wav2vec2.make_model(1, **wav2vec2.NO_DRAWS) if trainer is transformers else make_model()
    before = weights_of(model)
    return trainer(model, is_ours, precision), weights_of(model) - before


def refuse(*arguments):
    raise AssertionError("PyTorch's CTC loss was called")


if __name__ == "__main__":
    name, folder, precision = sys.argv[1:]
    theirs = train(globals()[name], False, precision)
    torch.ctc_loss = refuse  # This is what `functional.ctc_loss` calls.
    ours = train(globals()[name], True, precision)
    assert dist.get_world_size() == 2
    torch.save((theirs, ours), Path(folder, f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()
