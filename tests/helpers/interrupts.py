"""Small fits that are interrupted at a chosen place, and what must hold afterwards."""

import collections
import contextlib
import random
import signal
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_cmi
from lightning_cmi import (
    CMIBound,
    GradientDispersion,
    LangevinDynamics,
    LeaveOneOutBound,
    NoisyOptimizer,
    UnsupportedSetupError,
)
from tests.helpers import private
from tests.helpers.setups import QUIET, SCRATCH

STEPS = 4
_PACKAGE = str(Path(lightning_cmi.__file__).parent)


class Module(private.Module):
    """Logs, counts and draws. ``case.inner`` is its optimizer, unless ``is_private``."""

    is_private = False

    def __init__(self, case):
        super().__init__(case)
        self.calls = 0

    def training_step(self, batch):
        self.calls += 1
        self.log("draw", random.random() + np.random.rand())
        return super().training_step(batch)

    def configure_optimizers(self):
        return (
            super().configure_optimizers()
            if self.is_private
            else self.case.inner(self.parameters())
        )


def _examples(seed):
    return TensorDataset(*private.examples(12, seed).tensors[:2])


def _noisy_adam(params):
    return NoisyOptimizer(params, torch.optim.Adam, gradient_noise=0.3, lr=0.05)


def _all_three():
    return [CMIBound(num_pairs=4), LeaveOneOutBound(num_members=4), GradientDispersion(num_twins=4)]


def _plain_sgd(params):
    return torch.optim.SGD(params, lr=0.3)


#: For each kind of fit, its optimizer and its callbacks.
FITS = {
    "langevin": (lambda params: LangevinDynamics(params, 0.1, beta=300), _all_three),
    "noisy Adam": (_noisy_adam, _all_three),
    "opacus": (_plain_sgd, lambda: _all_three()[:2]),
    "plain SGD": (_plain_sgd, lambda: [GradientDispersion(num_twins=4, num_probes=1)]),
}


def _next_draws():
    """What each global stream gives next. It is drawn from copies."""
    python = random.Random()
    python.setstate(random.getstate())
    numpy = np.random.RandomState()
    numpy.set_state(np.random.get_state())
    return python.random(), numpy.rand(), hash(torch.get_rng_state().numpy().tobytes())


def _weights(module):
    return torch.cat([param.detach().flatten() for param in module.parameters()])


def _sums(callback):
    return callback.state_dict()["sums"]


class Fit:
    """One fit of ``STEPS`` updates. ``extra`` callbacks come before ours."""

    def __init__(self, kind, *extra, is_watched=True):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        optimizer, make_callbacks = FITS[kind]
        case = private.Private(lambda: private.mlp(nn.Dropout(0.2)), inner=optimizer, poisson=False)
        self.kind, self.module = kind, Module(case).double()
        self.module.is_private = kind == "opacus"
        self.callbacks = make_callbacks() if is_watched else []
        self.loader = DataLoader(_examples(1), 4)
        self.trainer = pl.Trainer(
            **QUIET,
            default_root_dir=SCRATCH.name,
            callbacks=[*extra, *self.callbacks],
            max_steps=STEPS,
            precision="64-true",
        )

    def run(self, around=contextlib.nullcontext):
        """Train inside ``around()``. True if the fit was interrupted."""
        self._before = self._process_state()
        is_interrupted = False
        try:
            with around():
                self.trainer.fit(self.module, self.loader, DataLoader(_examples(2), 12))
        except (KeyboardInterrupt, SystemExit):  # Lightning turns the one into the other
            is_interrupted = True
            self._look()  # while the traceback keeps its frames alive
        except (
            RuntimeError
        ) as error:  # Lightning's teardown fails if it is interrupted in `iter(loader)`
            if "iter(combined_loader)" not in str(error):
                raise
            is_interrupted = True
            self._look()
        else:
            self._look()
        return is_interrupted

    def _look(self):
        # Lightning ignores SIGINT for good if it is interrupted before or after its own loops.
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._before["handler"])
        self._after, self._draws = self._process_state(), _next_draws()

    def _process_state(self):
        trainer = self.trainer
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        owners = (self.module, self.loader, trainer.strategy, trainer.precision_plugin, loop)
        patches = {"log", "log_dict", "_get_iterator", "training_step", "process_dataloader"}
        patches |= {"convert_input", "post_backward", "_optimizer_step"}
        return {
            "default dtype": torch.get_default_dtype(),
            "grad mode": torch.is_grad_enabled(),
            "stdout": sys.stdout,
            "handler": signal.getsignal(signal.SIGINT),
            "patches": [patches & vars(owner).keys() for owner in owners],
        }

    def check(self):
        """Assert that nothing is left changed, and that the sums are right.

        Returns the number of updates that led to the weights, or None if the sums refuse to be read.
        """
        assert self._after == self._before, self._after
        expected = undisturbed(self.kind)
        for draw, real_ones in zip(self._draws, zip(*expected.draws, strict=True), strict=True):
            assert draw in real_ones
        try:
            for callback in self.callbacks:
                if callback.state_dict():
                    callback.compute()
        except UnsupportedSetupError as error:
            assert "in the middle of an update" in str(error)
            return None
        (applied,) = [
            k
            for k, weights in enumerate(expected.weights)
            if torch.equal(weights, _weights(self.module))
        ]
        assert self.module.calls in (applied, applied + 1)
        for callback, sums in zip(self.callbacks, expected.sums[applied], strict=True):
            if applied or callback.state_dict():
                assert callback.state_dict()["run"]["updates"] == applied
                found = {
                    name: x
                    for name, x in _sums(callback).items()
                    if name not in ("hessian_trace", "trace_step")
                }
                torch.testing.assert_close(
                    found, {name: sums[name] for name in found}, rtol=0, atol=0
                )
        return applied


class History(pl.Callback):
    """The weights and each callback's sums after 0, 1, ... updates."""

    def __init__(self):
        self.weights, self.sums = [], []

    def on_train_batch_start(self, trainer, module, *_):
        self.on_train_end(trainer, module)

    def on_train_end(self, trainer, module):
        self.weights.append(_weights(module))
        self.sums.append([_sums(callback) for callback in trainer.callbacks[1:]])


@cache
def undisturbed(kind):
    """The history of a fit that is not interrupted, with every state of the streams in one that is not watched."""
    history = History()
    Fit(kind, history).run()
    history.draws = set()
    random_functions = ("random", "rand", "dropout", "normal", "random_", "randint")

    def note(frame, event, function):
        if event in ("c_call", "c_return") and function.__name__ in random_functions:
            history.draws.add(_next_draws())

    unwatched = Fit(kind, is_watched=False)
    sys.setprofile(note)
    try:
        unwatched.run()
    finally:
        sys.setprofile(None)
    history.draws.add(unwatched._draws)
    return history


class AtLine:
    """Calls ``action`` once, before a line that the package runs, or ``contextlib`` for it.

    ``place`` is a file and a line number. The line's first ``skip`` runs pass.
    """

    def __init__(self, place=None, action=None, skip=0):
        self.place, self.action, self.skip = place, action, skip
        #: How often each place has run.
        self.runs = collections.Counter()

    def start(self):
        sys.settrace(self._on_call)

    @contextlib.contextmanager
    def stopping(self):
        """Tracing ends with this block."""
        earlier = sys.gettrace()
        try:
            yield
        finally:
            sys.settrace(earlier)

    @contextlib.contextmanager
    def __call__(self):
        with self.stopping():
            self.start()
            yield

    def _on_call(self, frame, event, argument):
        owner = frame.f_back if frame.f_code.co_filename == contextlib.__file__ else frame
        return self._on_line if owner.f_code.co_filename.startswith(_PACKAGE) else None

    def _on_line(self, frame, event, argument):
        if event == "line":
            place = (frame.f_code.co_filename, frame.f_lineno)
            self.runs[place] += 1
            if place == self.place and self.runs[place] == self.skip + 1:
                self.action()
        return self._on_line


def send_signal():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt
