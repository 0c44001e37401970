"""Record a run without the callback: its iterates, batches and random states, for the oracle to go through."""

import copy
import random

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, default_collate

from tests.helpers import device


class Indexed(Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return int(index), self.data[index]


class Parcel:
    """A batch with its indices and examples, opaque to Lightning."""

    def __init__(self, items, collate):
        self.indices, self.examples = (
            [index for index, _ in items],
            copy.deepcopy([example for _, example in items]),
        )
        self.collate_state = torch.get_rng_state()
        self.batch = collate([example for _, example in items])


class Recording(pl.Callback):
    """Keeps the iterates, batches and random states of one or more fits."""

    def __init__(self):
        self.steps, self.window, self.count = [], [], 0

    def on_train_start(self, trainer, module):
        plugin, real = trainer.precision_plugin, trainer.precision_plugin.convert_input

        def unwrap(batch):
            if isinstance(batch, Parcel):
                self.parcel, batch = batch, batch.batch
                self.parcel.state, self.parcel.device_state = (
                    torch.get_rng_state(),
                    device.random_state(),
                )
            return real(batch)

        plugin.convert_input = unwrap
        self.module, self.trainer, self.count = (
            module,
            trainer,
            trainer.global_step if trainer.ckpt_path else 0,
        )
        self.hook = trainer.optimizers[0].register_step_post_hook(self.after_update)

    def on_train_end(self, trainer, module):
        del trainer.precision_plugin.convert_input
        self.hook.remove()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self.window, self.before = [], copy.deepcopy(module.net.state_dict())
        self.parcel.epoch, self.parcel.step = trainer.current_epoch, trainer.global_step
        self.window.append(self.parcel)

    def after_update(self, optimizer, *_):
        names = {p: name for name, p in self.module.net.named_parameters()}
        settings = {}
        for group in optimizer.param_groups:
            values = {
                key: value(self.count) if callable(value) else value for key, value in group.items()
            }
            for p in filter(lambda p: p.requires_grad, group["params"]):
                seen = getattr(optimizer, "_inner", None) and optimizer._inner.seen[p]
                settings[names[p]] = {
                    **values,
                    "params": None,
                    "after": p.detach().cpu().double().clone(),
                    "seen": seen,
                }
        windows = [self.window]
        if self.trainer.world_size > 1:
            windows = [None] * self.trainer.world_size
            dist.all_gather_object(windows, self.window)
        self.steps.append((self.before, windows, settings, self.trainer.accumulate_grad_batches))
        self.count += 1


def record(setup, recording=None, fits=1, ckpt_path=None, **trainer_options):
    """Train without the callback. Returns the recording and everything that the callback must leave as it is."""
    recording = recording or Recording()
    module, train, held_out = setup.build()
    collate = setup.collate or default_collate
    loader = setup.make_loader(Indexed(train), collate_fn=lambda items: Parcel(items, collate))
    for _ in range(fits):
        trainer = setup.make_trainer([recording], **trainer_options)
        trainer.fit(
            module, loader, DataLoader(held_out, 4, collate_fn=setup.collate), ckpt_path=ckpt_path
        )
    return recording, footprint(trainer)


def footprint(trainer):
    module = trainer.lightning_module
    ours = ("bound", "pathwise", "diagnostics")
    return {
        "state": module.state_dict(),
        "streams": [
            device.random_state(),
            torch.tensor(np.random.get_state()[1].astype(int)),
            random.getstate()[1],
        ],
        "logs": {
            key: value
            for key, value in trainer.callback_metrics.items()
            if not key.startswith(ours)
        },
        "traces": getattr(module, "traces", list)(),
    }
