"""RiskCertificate refuses bad arguments, and whatever breaks a condition of its proof."""

import random
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_cmi import (
    LeaveOneOutBound,
    RiskCertificate,
    UnsupportedSetupError,
    replace_batch_norm,
)
from lightning_cmi._measure.checks import step_checks
from lightning_cmi._measure.step import BatchRejected
from tests.helpers.setups import Setup, fit, langevin, mlp, vectors
from tests.lightning.test_assumptions import Validates

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning_cmi.AssumptionWarning", "error:Something other than the optimizer"
)


class Classifier(Validates):
    def forward(self, inputs):
        return self.net(inputs)


PLAIN = Setup(module=Classifier, size=20, trainer={"precision": "32-true"})


def refusal(setup, callback=None, callbacks=(), **trainer_options):
    """The message of a fit that is refused before any weight has moved."""
    module, train, held_out = setup.build()
    before = [param.clone() for param in module.parameters()]
    trainer = setup.make_trainer([callback or RiskCertificate(), *callbacks], **trainer_options)
    with pytest.raises(UnsupportedSetupError) as error:
        trainer.fit(module, setup.make_loader(train), DataLoader(held_out, 4))
    assert all(map(torch.equal, before, module.parameters()))
    return str(error.value)


def certifies(setup, callback=None, **options):
    callback = callback or RiskCertificate()
    trainer = fit(setup, callback, **options)
    return (
        0 < trainer.callback_metrics["certificate/risk"] == callback.compute()["certificate/risk"]
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("confidence", value) for value in (0, 1, 95, -0.5, float("nan"), "high", None)),
        *(("num_folds", value) for value in (1, 0, 65, 2.5, True)),
        *(("choices", value) for value in (0, 0.5, -3, float("inf"), None)),
        *(("every_n_epochs", value) for value in (0, 1.5)),
        ("engine", "fast"),
        ("seed", 0.5),
    ],
)
def test_an_argument_out_of_range_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` is"):
        RiskCertificate(**{name: value})


@pytest.mark.parametrize("arguments", [{"loss": "mse"}, {"eval_dataset": DataLoader(vectors(2))}])
def test_an_argument_of_the_wrong_type_is_named(arguments):
    with pytest.raises(TypeError, match=f"`{next(iter(arguments))}` is"):
        RiskCertificate(**arguments)


def test_more_folds_than_examples():
    assert "only 20 training examples" in refusal(PLAIN, RiskCertificate(num_folds=21))
    assert certifies(PLAIN, RiskCertificate(num_folds=20))


def test_a_loss_outside_the_unit_interval():
    callback = RiskCertificate(loss=lambda module, batch: batch[1] - 0.5)
    assert "must lie in [0, 1]" in refusal(PLAIN, callback)


def test_a_loss_that_leaves_the_unit_interval_later_gives_no_certificate():
    callback = RiskCertificate(loss=lambda module, batch: batch[1] * module.global_step / 9)
    with pytest.raises(UnsupportedSetupError, match=r"(?s)lie in \[0, 1\].*is not lost"):
        fit(PLAIN, callback)
    assert list(callback.compute()) == ["certificate/information"]


def test_running_statistics():
    setup = replace(PLAIN, net=lambda: mlp(nn.BatchNorm1d(6)))
    callback = RiskCertificate()
    assert "replace_batch_norm" in refusal(setup, callback)
    with pytest.raises(UnsupportedSetupError, match="changes buffers"):
        callback.compute()
    assert certifies(replace(setup, net=lambda: replace_batch_norm(setup.net())))


def test_frozen_statistics_are_fine():
    assert certifies(replace(PLAIN, net=lambda: mlp(nn.BatchNorm1d(6).eval())))


def test_statistics_that_set_in_after_the_last_update():
    def refit(trainer, module):
        module.net[1].running_mean += 1

    setup = replace(PLAIN, net=lambda: mlp(nn.BatchNorm1d(6).eval()))
    callback = RiskCertificate()
    with pytest.raises(UnsupportedSetupError, match="changes buffers"):
        fit(setup, callback, callbacks=[pl.callbacks.LambdaCallback(on_train_end=refit)])
    with pytest.raises(UnsupportedSetupError, match="changes buffers"):
        callback.compute()


class Centres(nn.Module):
    """In eval mode it subtracts a running mean, which is no buffer."""

    def __init__(self, of_batch):
        super().__init__()
        self.of_batch = of_batch
        self.mean = torch.zeros(6)

    def forward(self, hidden):
        if not self.training:
            return hidden - self.mean
        self.mean = self.mean.lerp(self.of_batch(hidden.detach()), 0.01)
        return hidden


def test_running_statistics_in_a_plain_attribute():
    of_data = replace(PLAIN, net=lambda: mlp(Centres(lambda hidden: hidden.mean(0))))
    assert "predictions read" in refusal(of_data)
    with pytest.warns(UserWarning, match="an attribute"):
        assert certifies(replace(PLAIN, net=lambda: mlp(Centres(lambda hidden: torch.ones(6)))))


def test_running_statistics_in_a_step_that_cannot_run_twice_in_a_row(monkeypatch):
    side_loss, rejected = step_checks.side_loss, []

    def rejects_what_follows(runner, micro, examples, *, rewind=True):
        if rewind:
            return side_loss(runner, micro, examples)
        rejected.append(examples)
        raise BatchRejected(RuntimeError("a queue is full"), len(examples), micro.size)

    monkeypatch.setattr(step_checks, "side_loss", rejects_what_follows)
    of_data = replace(PLAIN, net=lambda: mlp(Centres(lambda hidden: hidden.mean(0))))
    assert "predictions read" in refusal(of_data)
    assert len(rejected) == 2


def test_running_statistics_behind_a_head_of_zeros():
    def net():
        layers = mlp(Centres(lambda hidden: hidden.mean(0)))
        nn.init.zeros_(layers[-1].weight)
        return layers

    assert "predictions read" in refusal(replace(PLAIN, net=net))


def fills_an_attribute(trainer, module, outputs, batch, batch_idx):
    module.net[1].mean = module.net[0](batch[0]).detach().mean(0)


def refits_the_head(trainer, module, *_):
    module.net[-1].bias.data.copy_(trainer.train_dataloader.dataset.tensors[1].bincount())


def stops(trainer, *_):
    trainer.should_stop = True


@pytest.mark.parametrize(
    ("hook", "function", "warning"),
    [
        ("on_train_batch_end", fills_an_attribute, "through a frozen weight or an attribute"),
        ("on_train_epoch_end", refits_the_head, "has changed `net.3.bias`"),
        ("on_train_end", refits_the_head, "has changed `net.3.bias`"),
        ("on_train_epoch_end", stops, "Your code has stopped the fit early"),
    ],
)
def test_what_a_hook_may_have_read_gets_a_warning(hook, function, warning, said):
    setup = replace(PLAIN, net=lambda: mlp(Centres(torch.zeros_like).eval()))
    with pytest.warns(UserWarning, match=warning):
        assert certifies(setup, callbacks=[pl.callbacks.LambdaCallback(**{hook: function})])
    assert "1 warning(s) apply" in said[-1]


def test_a_sampler_of_ones_own_gets_a_warning():
    class ByLabel(list):
        pass

    setup = replace(PLAIN, loader=lambda data: {"batch_size": 5, "sampler": ByLabel(range(20))})
    with pytest.warns(UserWarning, match="a sampler of your own, ByLabel"):
        assert certifies(setup)


def test_labels_that_are_cleaned_during_the_fit():
    def clean(trainer, module):
        trainer.train_dataloader.dataset.tensors[1][-1] += 1
        trainer.train_dataloader.dataset.tensors[1][-1] %= 3

    cleaner = pl.callbacks.LambdaCallback(on_train_epoch_end=clean)
    with pytest.raises(UnsupportedSetupError, match="examples have changed"):
        fit(PLAIN, RiskCertificate(), callbacks=[cleaner])


def test_two_certificates():
    class Another(RiskCertificate):
        pass

    assert "takes one RiskCertificate" in refusal(PLAIN, callbacks=[Another(num_folds=2)])


def test_an_average_of_a_constant_buffer_is_no_change():
    def net():
        layers = mlp()
        layers.register_buffer("constant", torch.rand(100))
        return layers

    if not hasattr(pl.callbacks, "EMAWeightAveraging"):
        pytest.skip("This Lightning has no EMAWeightAveraging.")
    assert certifies(
        replace(PLAIN, net=net), callbacks=[pl.callbacks.EMAWeightAveraging(decay=0.9)]
    )


class Padded(nn.Module):
    """In eval mode, torch's encoder makes nested tensors of a batch with a padding mask."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, inputs):
        is_padding = torch.tensor([False, False, True]).expand(len(inputs), 3)
        return self.encoder(inputs, src_key_padding_mask=is_padding)[:, 0]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_in_eval_mode():
    setup = replace(PLAIN, net=Padded, data=lambda size: vectors(size, (3, 4)))
    assert certifies(setup, callbacks=[LeaveOneOutBound()], max_epochs=1)


def test_batch_statistics_in_eval_mode():
    setup = replace(PLAIN, net=lambda: mlp(nn.BatchNorm1d(6, track_running_stats=False)))
    assert "depends on the rest of its batch" in refusal(setup)


class Remembers(Classifier):
    memory = 0.0

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        shifted, self.memory = inputs + self.memory, inputs.mean(0)
        return super().training_step((shifted, labels), batch_idx)


def test_a_memory_bank():
    with pytest.raises(UnsupportedSetupError, match="memory banks"):
        fit(replace(PLAIN, module=Remembers), RiskCertificate())


def with_copies(size, num_copies):
    inputs, labels = vectors(size - num_copies).tensors
    places = torch.randperm(size) % (size - num_copies)
    return TensorDataset(inputs[places], labels[places])


@pytest.mark.parametrize(
    ("size", "data"),
    [
        (20, lambda size: ConcatDataset([vectors(size // 2)] * 2)),
        (5000, lambda size: with_copies(size, size // 20)),  # a sample would show few of them
    ],
)
def test_copies(size, data):
    assert "several times" in refusal(replace(PLAIN, size=size, data=data))


def test_a_few_copies_may_be_chance():
    setup = replace(PLAIN, size=100, data=lambda size: with_copies(size, 2))
    with pytest.warns(UserWarning, match="2 training examples are exact copies"):
        assert certifies(setup, max_epochs=1)


class Jittered(Dataset):
    def __init__(self, size):
        self.clean = vectors(size)

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        inputs, label = self.clean[index]
        return inputs + random.random(), label


def test_augmentation_needs_an_eval_dataset():
    setup = replace(PLAIN, data=Jittered)
    assert "Pass `eval_dataset=`" in refusal(setup)
    _, train, _ = setup.build()
    callback = RiskCertificate(eval_dataset=train.clean)
    module = fit(setup, callback).lightning_module
    inputs, labels = train.clean.tensors
    error = (module(inputs).argmax(1) != labels).double().mean()
    assert callback.compute()["certificate/train"] == pytest.approx(float(error))


@pytest.mark.parametrize(("size", "cause"), [(19, "has 19 examples"), (20, "another label")])
def test_an_eval_dataset_of_other_examples(size, cause):
    torch.manual_seed(5)
    assert cause in refusal(PLAIN, RiskCertificate(eval_dataset=vectors(size)))


def test_a_weighted_sampler():
    def weighted(data):
        return {"batch_size": 5, "sampler": WeightedRandomSampler(data.tensors[1] + 1, 20)}

    assert "weighted sampler" in refusal(replace(PLAIN, loader=weighted))


def on_plateau(key):
    def configure(net):
        optimizer = langevin(net)
        schedule = {"scheduler": ReduceLROnPlateau(optimizer), "monitor": key}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    return replace(PLAIN, optimizer=configure)


@pytest.mark.parametrize("key", ["train_loss", "certificate/information", "risk/train"])
def test_a_schedule_that_watches_the_training_set(key):
    callback = RiskCertificate(choices=1000)
    assert f"watches `{key}`" in refusal(on_plateau(key), callback, [LeaveOneOutBound()])


def test_a_schedule_that_watches_the_eval_dataset():
    setup = replace(on_plateau("val_loss"), data=Jittered)
    module, train, _ = setup.build()
    trainer = setup.make_trainer([RiskCertificate(eval_dataset=train.clean)])
    with pytest.raises(UnsupportedSetupError, match="watches `val_loss`"):
        trainer.fit(module, setup.make_loader(train), DataLoader(train.clean))


def test_held_out_data_may_steer_the_training():
    assert certifies(on_plateau("val_loss"), callbacks=[EarlyStopping("val_loss")])


@pytest.mark.parametrize(
    ("chooser", "every_n_epochs", "options", "num_models"),
    [
        (lambda: EarlyStopping("train_loss"), None, {"max_epochs": 3}, 3),
        (lambda: EarlyStopping("train_loss"), None, {"val_check_interval": 2}, 4),
        (lambda: EarlyStopping("train_loss"), None, {"max_epochs": -1, "max_steps": 9}, 3),
        (lambda: EarlyStopping("certificate/risk"), 1, {"max_epochs": 3}, 3),
        (lambda: ModelCheckpoint(monitor="val_loss"), 1, {"max_epochs": 3}, 3),
        (
            lambda: ModelCheckpoint(monitor="certificate/risk", every_n_epochs=2),
            2,
            {"max_epochs": 4},
            2,
        ),
    ],
)
def test_choosing_a_model_must_be_paid_for(chooser, every_n_epochs, options, num_models, tmp_path):
    options = {**options, "enable_checkpointing": True, "default_root_dir": tmp_path}
    too_few = RiskCertificate(choices=num_models - 1, every_n_epochs=every_n_epochs)
    assert f"Set it to {num_models} times" in refusal(PLAIN, too_few, [chooser()], **options)
    enough = RiskCertificate(choices=num_models, every_n_epochs=every_n_epochs)
    assert certifies(PLAIN, enough, callbacks=[chooser()], **options)


def test_choosing_among_endless_or_unlogged_models():
    callback = RiskCertificate(choices=10**9)
    stopper = EarlyStopping("train_loss")
    assert "any number" in refusal(PLAIN, callback, [stopper], max_epochs=-1)
    assert "every_n_epochs=1" in refusal(PLAIN, None, [EarlyStopping("certificate/risk")])


def test_lr_find(tmp_path):
    module, train, _ = PLAIN.build()
    trainer = PLAIN.make_trainer([RiskCertificate()], default_root_dir=tmp_path)
    Tuner(trainer).lr_find(module, PLAIN.make_loader(train), num_training=4, update_attr=False)
    with pytest.raises(UnsupportedSetupError, match="lr_find"):
        trainer.fit(module, PLAIN.make_loader(train))


def test_weights_from_an_earlier_fit():
    module, train, _ = PLAIN.build()
    PLAIN.make_trainer([RiskCertificate()]).fit(module, PLAIN.make_loader(train))
    with pytest.raises(UnsupportedSetupError, match="earlier fit"):
        PLAIN.make_trainer([RiskCertificate()]).fit(module, PLAIN.make_loader(train))


def test_a_second_fit_that_is_refused_at_its_start_keeps_the_certificate():
    module, train, _ = PLAIN.build()
    callback = RiskCertificate()
    PLAIN.make_trainer([callback]).fit(module, PLAIN.make_loader(train))
    before = callback.compute()
    weighted = DataLoader(train, 5, sampler=WeightedRandomSampler(train.tensors[1] + 1, 20))
    with pytest.raises(UnsupportedSetupError, match="weighted sampler"):
        PLAIN.make_trainer([callback]).fit(module, weighted)
    assert callback.compute() == before and "certificate/risk" in before
