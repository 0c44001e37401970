"""Small fits that are interrupted at a chosen line, and what must hold afterwards.

A test runs a `Fit` inside an `AtLine`, which interrupts it, and then calls `Fit.check`. That
compares it with the same fit left `undisturbed`.
"""

import collections
import contextlib
import random
import signal
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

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

#: The number of updates in a fit that is not interrupted.
STEPS = 4
_PACKAGE = str(Path(lightning_cmi.__file__).parent)


class Module(private.Module):
    """A module whose training step logs, counts and draws, so that a leftover side pass shows.

    Its optimizer is ``case.inner``, which Opacus wraps only if ``is_private``.
    """

    is_private = False

    def __init__(self, case):
        super().__init__(case)
        self.calls = 0

    def training_step(self, batch):
        """Count the call, log a draw from Python's and NumPy's streams, and return the loss."""
        self.calls += 1
        self.log("draw", random.random() + np.random.rand())
        return super().training_step(batch)

    def configure_optimizers(self):
        """The case's optimizer, with or without Opacus."""
        if self.is_private:
            return super().configure_optimizers()
        return self.case.inner(self.parameters())


def _examples(seed):
    inputs, labels, _ = private.examples(12, seed).tensors
    return TensorDataset(inputs, labels)


def _noisy_adam(params):
    return NoisyOptimizer(params, torch.optim.Adam, gradient_noise=0.3, lr=0.05)


def _both_bounds():
    return [CMIBound(num_pairs=4), LeaveOneOutBound(num_members=4)]


def _all_three():
    return [*_both_bounds(), GradientDispersion(num_twins=4)]


def _plain_sgd(params):
    return torch.optim.SGD(params, lr=0.3)


#: For each kind of fit, what makes its optimizer and what makes its callbacks.
FITS = {
    "langevin": (lambda params: LangevinDynamics(params, 0.1, beta=300), _all_three),
    "noisy Adam": (_noisy_adam, _all_three),
    "opacus": (_plain_sgd, _both_bounds),
    "plain SGD": (_plain_sgd, lambda: [GradientDispersion(num_twins=4, num_probes=1)]),
}


class _Draws(NamedTuple):
    """A fingerprint of each global random stream."""

    python: float
    numpy: float
    torch: int


def _next_draws():
    """The `_Draws` of this moment. They come from copies, so the streams stay as they are."""
    python = random.Random()
    python.setstate(random.getstate())
    numpy = np.random.RandomState()
    numpy.set_state(np.random.get_state())
    return _Draws(python.random(), numpy.rand(), hash(torch.get_rng_state().numpy().tobytes()))


def _weights(module):
    """All weights, as one vector."""
    return torch.cat([param.detach().flatten() for param in module.parameters()])


def _sums(callback):
    return callback.state_dict()["sums"]


class Fit:
    """One fit of `STEPS` updates.

    Args:
        kind: A key of `FITS`.
        *extra: Callbacks that come before the package's.
        is_watched: Whether the package's callbacks are added at all.
    """

    def __init__(self, kind, *extra, is_watched=True):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        optimizer, make_callbacks = FITS[kind]
        case = private.Private(lambda: private.mlp(nn.Dropout(0.2)), inner=optimizer, poisson=False)
        self.kind = kind
        self.module = Module(case).double()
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
        """Train inside the context ``around()``, and return whether the fit was interrupted."""
        self._before = self._process_state()
        is_interrupted = False
        try:
            with around():
                self.trainer.fit(self.module, self.loader, DataLoader(_examples(2), 12))
        except (KeyboardInterrupt, SystemExit):  # Lightning turns the one into the other
            is_interrupted = True
            self._note_state_after()  # while the traceback keeps its frames alive
        except RuntimeError as error:
            # Lightning's teardown fails if it is interrupted in `iter(loader)`.
            if "iter(combined_loader)" not in str(error):
                raise
            is_interrupted = True
            self._note_state_after()
        else:
            self._note_state_after()
        return is_interrupted

    def _note_state_after(self):
        # Lightning ignores SIGINT for good if it is interrupted before or after its own loops.
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._before["handler"])
        self._after = self._process_state()
        self._draws = _next_draws()

    def _process_state(self):
        """All that the package changes for a while during a fit, and must put back."""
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

        Returns:
            The number of updates that led to the weights, or None if the sums refuse to be read.
        """
        assert self._after == self._before, self._after
        expected = undisturbed(self.kind)
        # Each stream must be in a state that it also passes through in a fit without callbacks.
        for stream, draw in self._draws._asdict().items():
            assert draw in {getattr(draws, stream) for draws in expected.draws}, stream
        try:
            for callback in self.callbacks:
                if callback.state_dict():
                    callback.compute()
        except UnsupportedSetupError as error:
            assert "in the middle of an update" in str(error)
            return None
        (applied,) = [
            updates
            for updates, weights in enumerate(expected.weights)
            if torch.equal(weights, _weights(self.module))
        ]
        assert self.module.calls in (applied, applied + 1)
        for callback, sums in zip(self.callbacks, expected.sums[applied], strict=True):
            if applied or callback.state_dict():
                assert callback.state_dict()["run"]["updates"] == applied
                _assert_same_sums(_sums(callback), sums)
        return applied


def _assert_same_sums(found, expected):
    """Compare all sums but the Hessian's trace, which is taken only when a value is reported."""
    names = found.keys() - {"hessian_trace", "trace_step"}
    for name in names:
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=0)


class History(pl.Callback):
    """What a fit goes through.

    Attributes:
        weights: The weights after 0, 1, ... updates.
        sums: Each callback's sums at the same moments.
        draws: Every state of the random streams in the fit without callbacks. `undisturbed` adds
            them.
    """

    def __init__(self):
        self.weights = []
        self.sums = []
        self.draws = set()

    def on_train_batch_start(self, trainer, module, *_):
        """Note the state before each update."""
        self.on_train_end(trainer, module)

    def on_train_end(self, trainer, module):
        """Note the state after the last update."""
        self.weights.append(_weights(module))
        self.sums.append([_sums(other) for other in trainer.callbacks if other is not self])


@cache
def undisturbed(kind):
    """The `History` of a fit of this kind that is not interrupted."""
    history = History()
    Fit(kind, history).run()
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
    """Calls ``action`` once, before a line that the package runs, or ``contextlib`` runs for it.

    Args:
        place: A file name and a line number. With None, the lines are only counted.
        action: What to call, such as `send_signal`.
        skip: How many runs of that line to let pass first.
    """

    def __init__(self, place=None, action=None, skip=0):
        self.place = place
        self.action = action
        self.skip = skip
        #: How often each place has run.
        self.runs = collections.Counter()

    def start(self):
        """Start to trace the package's lines."""
        sys.settrace(self._on_call)

    @contextlib.contextmanager
    def stopping(self):
        """A context at whose end the tracing stops."""
        earlier = sys.gettrace()
        try:
            yield
        finally:
            sys.settrace(earlier)

    @contextlib.contextmanager
    def __call__(self):
        """A context inside which the package's lines are traced."""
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
    """Interrupt as Ctrl-C does, through the signal's handler."""
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    """Interrupt by an exception, which no signal handler can put off."""
    raise KeyboardInterrupt
