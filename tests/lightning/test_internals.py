"""Each use of Lightning's private parts, in both namespaces.

A failure here means that Lightning has changed.
"""

import importlib

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader

from lightning_cmi._lightning import internals
from tests.helpers.setups import QUIET, cross_entropies, mlp, vectors

TRAINING = {"train_dataloader": lambda self: DataLoader(vectors(10), 2)}


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


def subclass(base, **hooks):
    return type("Own", (base,), hooks)()


def fit(pl, hooks, *loaders, datamodule=None, **options):
    """Train a module with these hooks for one epoch, of five batches."""
    plain = {
        "training_step": lambda self, batch: cross_entropies(self.net, batch).mean(),
        "validation_step": lambda self, *_: None,
        "configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), 0.1),
    }
    module = subclass(pl.LightningModule, **plain | TRAINING | hooks)
    module.net = mlp()
    trainer = pl.Trainer(**{**QUIET, "max_epochs": 1, "limit_val_batches": 0, **options})
    trainer.fit(module, *loaders, datamodule=datamodule)
    return trainer


@pytest.mark.parametrize(
    "source", ["none", "argument", "list", "module", "data module", "combined", "sanity check"]
)
def test_validation_loaders(pl, source):
    one, two, seen = DataLoader(vectors(2)), DataLoader(vectors(3)), []
    hooks = {"on_train_start": lambda self: seen.extend(internals.validation_loaders(self.trainer))}
    given = {"argument": one, "list": [one, two], "sanity check": one}
    given["combined"] = pl.utilities.CombinedLoader({"a": one, "b": two}, "sequential")
    own = {"val_dataloader": lambda self: one}
    fit(
        pl,
        hooks | (own if source == "module" else {}),
        None,
        given.get(source),
        datamodule=subclass(pl.LightningDataModule, **own, **TRAINING)
        if source == "data module"
        else None,
        limit_val_batches=1,
        num_sanity_val_steps=int(source == "sanity check"),
    )
    assert seen == {"none": [], "list": [one, two], "combined": [one, two]}.get(source, [one])


def test_training_iterators(pl):
    sizes = []

    def replace_iterator(self):
        internals.training_iterators(self.trainer)[0] = iter(DataLoader(vectors(15), 3))

    hooks = {
        "on_train_start": replace_iterator,
        "on_train_batch_start": lambda _, x, i: sizes.append(len(x[0])),
    }
    fit(pl, {**TRAINING, **hooks})
    assert sizes == [3] * 5


def test_is_accumulating(pl):
    seen = []

    def note(self, *_):
        seen.append((internals.is_accumulating(self.trainer), self.global_step))

    fit(pl, {"on_after_backward": note, "on_train_batch_end": note}, accumulate_grad_batches=3)
    assert seen[0::2] == [(True, 0), (True, 0), (False, 0), (True, 1), (False, 1)]
    assert seen[1::2] == [(True, 0), (True, 0), (False, 1), (True, 1), (False, 2)]


@pytest.mark.parametrize("owner", ["nobody", "module", "data module"])
def test_before_transfer(pl, owner):
    seen = []
    own = {
        "on_before_batch_transfer": lambda self, batch, index: (
            (owner, index) if batch == "probe" else batch
        )
    }
    hooks = {"on_train_start": lambda self: seen.append(internals.before_transfer(self, "probe"))}
    data = subclass(pl.LightningDataModule, **own, **TRAINING) if owner == "data module" else None
    fit(pl, hooks | (own if owner == "module" else {}), datamodule=data)
    assert seen == ["probe" if owner == "nobody" else (owner, 0)]


def test_logged_in_training(pl):
    seen = []
    hooks = {
        "on_train_batch_end": lambda self, *_: self.log("train", 1.0, on_epoch=True, batch_size=2),
        "validation_step": lambda self, batch: self.log("val", 1.0),
        "on_train_epoch_end": lambda self: seen.append(internals.logged_in_training(self.trainer)),
    }
    trainer = fit(pl, hooks, None, DataLoader(vectors(2)), limit_val_batches=1)
    assert (
        seen
        == [set(trainer.callback_metrics) - {"val"}]
        == [{"train", "train_step", "train_epoch"}]
    )


def test_checkpoint_interval(pl):
    options = [{}, {"every_n_epochs": 3}, {"every_n_train_steps": 7}]
    assert [
        internals.checkpoint_interval(pl.callbacks.ModelCheckpoint(**each)) for each in options
    ] == [0, 0, 7]


@pytest.mark.parametrize(
    ("strategy", "is_spawned"), [("auto", 0), ("ddp", 0), ("ddp_spawn", 1), ("ddp_fork", 1)]
)
def test_is_spawned(pl, strategy, is_spawned):
    assert internals.is_spawned(pl.Trainer(**QUIET, strategy=strategy)) == is_spawned


def test_has_communication_hook(pl):
    assert internals.has_communication_hook(
        pl.strategies.DDPStrategy(ddp_comm_hook=fp16_compress_hook)
    )
    assert not internals.has_communication_hook(pl.strategies.DDPStrategy())
    assert not internals.has_communication_hook(pl.strategies.SingleDeviceStrategy())


def test_optimizer_step_wrapped(pl):
    seen = []

    def around(self):
        def wrapper(real, batch_index, closure):
            before = self.global_step
            real(batch_index, closure)
            seen.append((batch_index, before, self.global_step))

        self.wrapped = internals.optimizer_step_wrapped(self.trainer, wrapper)
        self.wrapped.__enter__()

    hooks = {
        "on_train_start": around,
        "on_train_end": lambda self: self.wrapped.__exit__(None, None, None),
    }
    fit(pl, hooks, accumulate_grad_batches=2)
    assert seen == [(1, 0, 1), (3, 1, 2), (4, 2, 3)]


@pytest.mark.parametrize(
    ("uri", "is_folder"),
    [
        ("file:./mlruns", True),
        ("runs/ml", True),
        ("sqlite:///mlflow.db", False),
        ("databricks", False),
    ],
)
def test_is_mlflow_file_store(pl, uri, is_folder):
    logger = object.__new__(pl.loggers.MLFlowLogger)  # its constructor needs mlflow
    logger._tracking_uri = uri
    assert logger.save_dir == (
        "./mlruns" if uri.startswith("file:") else None
    )  # Lightning reads that name
    assert internals.is_mlflow_file_store(logger) == is_folder
    assert not internals.is_mlflow_file_store(pl.loggers.CSVLogger("."))


def test_loggers_muted(pl, tmp_path):
    def write(self):
        with pytest.raises(KeyError), internals.loggers_muted(self.trainer):
            self.logger.experiment.add_image("muted", None)
            self.loggers[1].log_metrics({"muted": 1.0}, step=0)
            raise KeyError
        self.loggers[1].log_metrics({"heard": 1.0}, step=0)

    loggers = [pl.loggers.CSVLogger(tmp_path, name) for name in "ab"]
    assert fit(pl, {"on_train_start": write}, logger=loggers).loggers == loggers
    assert (tmp_path / "b" / "version_0" / "metrics.csv").read_text().split() == [
        "heard,step",
        "1.0,0",
    ]


def test_every_function_has_a_test():
    own = [
        name
        for name, value in vars(internals).items()
        if getattr(value, "__module__", "") == internals.__name__
    ]
    names = [name for name in own if not name.startswith("_")]
    assert len(names) >= 8 and [name for name in names if f"test_{name}" not in globals()] == []


def test_save_checkpoint_alone(pl, tmp_path):
    trainer = fit(pl, {})
    trainer.strategy.barrier = None
    internals.save_checkpoint_alone(trainer, f"{tmp_path}/new/saved.ckpt")
    assert torch.load(tmp_path / "new" / "saved.ckpt", weights_only=True)["global_step"] == 5
