"""A hook is found wherever it is written, whatever it is called, and however it is attached."""

import functools
import importlib.util
import sys
import types

import lightning.pytorch
import pytest
import pytorch_lightning as pl
from torch import nn

from lightning_cmi import CMIBound, GradientDispersion, UnsupportedSetupError
from lightning_cmi._base.libraries import has_lightning_package
from lightning_cmi._lightning.namespaces import is_ours, overrides
from tests.helpers.checks import check
from tests.helpers.setups import Module, Setup, fit

HOOK = "on_before_optimizer_step"
#: So late that no check of the first steps sees it.
FIRST_CLIPPED_STEP = 4


def clip_late(net):
    if net.step >= FIRST_CLIPPED_STEP:
        nn.utils.clip_grad_norm_(net.parameters(), 0.05)


class Counting(Module):
    """Keeps the step's number among the weights' state, where the oracle finds it."""

    def __init__(self, setup):
        super().__init__(setup)
        self.net.register_buffer("step", self.net[0].bias.new_zeros(()))

    def on_train_batch_end(self, *_):
        self.net.step += 1


def module_hook(file="app.model"):
    """A new function, as if it were written in this file."""
    return eval("lambda module, optimizer: clip(module.net)", {"__name__": file, "clip": clip_late})


def in_class(hook):
    return type("Clipping", (Counting,), {HOOK: hook, "__module__": hook.__module__})


def on_instance(bind):
    def make(setup):
        module = Counting(setup)
        setattr(module, HOOK, bind(module))
        return module

    return make


class SetsItLate(Counting):
    def on_train_batch_end(self, *_):
        super().on_train_batch_end()
        if self.net.step == FIRST_CLIPPED_STEP:
            setattr(self, HOOK, types.MethodType(module_hook(), self))


MODULES = {
    "set during the fit": SetsItLate,
    "app.core.module": in_class(module_hook("app.core.module")),
    "hardcore.hooks": in_class(module_hook("hardcore.hooks")),
    "wraps the default": in_class(
        functools.wraps(getattr(pl.LightningModule, HOOK))(module_hook())
    ),
    "bound to the instance": on_instance(
        lambda module: types.MethodType(module_hook("core.hooks"), module)
    ),
    "a partial that wraps the default": on_instance(
        lambda module: functools.update_wrapper(
            functools.partial(module_hook(), module), getattr(module, HOOK)
        )
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_late_clipping_is_exact(name):
    check(
        Setup(
            module=MODULES[name], edit=clip_late, engine="replay", baselines=False, warns="buffers"
        )
    )


def callback_hook(trainer, module, optimizer):
    if trainer.global_step >= FIRST_CLIPPED_STEP:
        nn.utils.clip_grad_norm_(module.parameters(), 0.05)


def subclass(base, file="app.callbacks"):
    def hook(self, *arguments):
        getattr(base, HOOK)(self, *arguments)
        callback_hook(*arguments)

    hook.__module__ = file
    return type("Clipping", (base,), {HOOK: hook, "__module__": file})


CALLBACKS = {
    "app.callbacks.callback": lambda: [
        CMIBound(),
        subclass(pl.Callback, "app.callbacks.callback")(),
    ],
    "LambdaCallback": lambda: [CMIBound(), pl.callbacks.LambdaCallback(**{HOOK: callback_hook})],
    "a subclass of CMIBound": lambda: [subclass(CMIBound)()],
    "a subclass of GradientDispersion": lambda: [CMIBound(), subclass(GradientDispersion)()],
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callbacks_late_clipping_is_refused(name):
    with pytest.raises(UnsupportedSetupError, match="gradient"):
        fit(Setup(size=20), None, callbacks=CALLBACKS[name]())


@pytest.mark.parametrize("package", [pl, lightning.pytorch])
def test_lightnings_defaults_are_no_hooks_until_they_are_replaced(package, monkeypatch):
    module = package.LightningModule()
    for hook in (HOOK, "forward", "backward", "optimizer_step", "configure_gradient_clipping"):
        assert not overrides(module, hook)
    assert not overrides(package.LightningDataModule(), "on_after_batch_transfer")
    assert not overrides(package.callbacks.LambdaCallback(), HOOK)
    assert not overrides(None, HOOK)
    monkeypatch.setattr(package.core.hooks.ModelHooks, HOOK, module_hook())
    assert overrides(module, HOOK)


def test_a_callback_is_ours_by_its_class():
    assert not overrides(CMIBound(), HOOK) and overrides(subclass(CMIBound)(), HOOK)
    assert is_ours(CMIBound()) and is_ours(GradientDispersion())
    assert not is_ours(subclass(pl.Callback, "lightning_cmi._callbacks_of_mine")())


@pytest.mark.parametrize(
    "file", ["lightning.py", "lightning/__init__.py", "lightning/pytorch.py", "lightning/a.py"]
)
def test_a_users_own_lightning_is_neither_taken_for_the_package_nor_run(
    file, tmp_path, monkeypatch
):
    assert has_lightning_package()
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("raise AssertionError('The file of the user was run.')")
    monkeypatch.delitem(sys.modules, "lightning")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert importlib.util.find_spec("lightning") is not None
    assert not has_lightning_package()
