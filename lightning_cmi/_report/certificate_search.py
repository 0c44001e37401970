"""What `find_noise` needs to look for the lowest certificate, and to keep that certificate true.

Choosing a model by its certificate is allowed if the certificate pays for every model that could
have been chosen. So the search obeys three rules:

1. Every noise is one of `GRID`, which depends on nothing: not on `start`, and not on any result.
2. No noise is trained twice, so each is one candidate for each of the run's own `choices`.
3. Each training's callback multiplies its `choices` by the size of the grid (`_base/search.py`).

The order in which the grid is visited may then depend on the results in any way.
"""

import copy
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_cmi._base.rounding import exact_count, percent_up
from lightning_cmi._base.search import search_size
from lightning_cmi._callbacks.certificate import RiskCertificate
from lightning_cmi._callbacks.closing import beats_constant
from lightning_cmi._lightning.certificate_table import statement
from lightning_cmi._report.certificates import Certified, certified
from lightning_cmi._report.noise_goals import Lowest, Trial, log_factor
from lightning_cmi.functional._certificate import budget_constants, even_fold_sizes
from lightning_cmi.metrics._certificate import RISK_KEY

#: Round numbers that are about equally far apart on a logarithmic scale.
_WITHIN_DECADE = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
#: The 121 noises from 1e-8 to 1e4. A change would add candidates to searches that users repeat.
GRID = (*(float(f"{lead}e{power}") for power in range(-8, 4) for lead in _WITHIN_DECADE), 1e4)
#: The information, in nats per example, near which a certificate on much data tends to be lowest.
_INFORMATION_NEAR_LOWEST = 0.01


@dataclass(frozen=True)
class CertifiedModel:
    """The model with the lowest certificate of a search. It prints as one sentence for a paper.

    Attributes:
        risk: The certificate. It allows for having been picked as the lowest of the search.
        weights: The module's ``state_dict()``, on the CPU. The certificate is for these alone.
        noise: The noise that this model was trained with.
        choices: The run's own ``choices``, times the number of noises in the grid.
    """

    risk: float
    weights: dict[str, Any] = field(repr=False)
    noise: float
    choices: int
    _sentence: str = field(repr=False)

    def __str__(self) -> str:
        return self._sentence


@dataclass(frozen=True)
class _CertifiedTrial(Trial):
    """A trial with a certificate. `step` leads from its log(noise) to the forecast lowest one."""

    step: float = 0.0


@dataclass(frozen=True)
class LowestCertificate(Lowest):
    """The goal of the noise in `GRID` at which the certificate is lowest.

    It first follows the information, which still responds where the certificate is flat.
    """

    def candidate(self, noise: float, trials: Sequence[Trial]) -> float | None:
        """Return the nearest noise of the grid that has not been tried, if one is left."""
        tried = {trial.noise for trial in trials}
        untried = [one for one in GRID if one not in tried]
        return min(untried, key=lambda one: abs(math.log(one) - math.log(noise)), default=None)

    def describe(self, value: float) -> str:
        """Return a certificate as text, rounded up."""
        return percent_up(value)

    def shortfall(self, trained: Sequence[Trial]) -> str | None:
        """Return what to do if the lowest value lies at an end of the noises tried, else None."""
        if note := super().shortfall(trained):
            return f"{note} Keep the seeds of `train`, or else count each search in `choices`."
        return None

    def _forecast_step(self, trial: Trial) -> float | None:
        assert isinstance(trial, _CertifiedTrial)
        return trial.step


class CertificateReader:
    """Reads the trainings of one search, and keeps the model with the lowest certificate.

    Attributes:
        best: That model, or None while no training has given a certificate.
    """

    def __init__(self) -> None:
        self.best: CertifiedModel | None = None
        self._first: Certified | None = None
        self._callbacks: weakref.WeakSet[RiskCertificate] = weakref.WeakSet()

    def read(self, trainer: Any, noise: float) -> Trial:
        """Read the certificate from the Trainer that `train` returned.

        Raises:
            ValueError: If it would not hold for the model that the search might report.
        """
        callback = self._new_callback(trainer)
        callback.compute()  # It raises without a fit, after a refusal, and for other weights.
        result = certified(callback.state_dict())
        self._check_same_terms(result)
        if math.isnan(result.information):
            return Trial(noise, "diverged")
        module = trainer.lightning_module
        _check_has_ended(result)
        if self.best is None or result.risk < self.best.risk:
            sentence = statement(
                result.risk,
                n=result.n,
                confidence=result.confidence,
                choices=result.choices,
                loss_kind=callback._loss_kind,
            )
            weights = {name: _host_copy(value) for name, value in module.state_dict().items()}
            self.best = CertifiedModel(result.risk, weights, noise, result.choices, sentence)
        return _CertifiedTrial(
            noise,
            "trained",
            result.risk,
            beats_constant=beats_constant(trainer),
            step=_forecast_step(result),
        )

    def _new_callback(self, trainer: Any) -> RiskCertificate:
        """The Trainer's callback, checked to be made for this training of this search."""
        found = certificate_callbacks(trainer)
        if len(found) != 1:
            raise ValueError(
                f"The Trainer that `train` returned has {len(found)} RiskCertificate callbacks. "
                f"Give it exactly one, to log `{RISK_KEY}`."
            )
        (callback,) = found
        if callback._search_size != search_size() or callback in self._callbacks:
            raise ValueError(
                "The RiskCertificate was not made in this call of `train`, so its certificate does "
                "not pay for the search. Make a new one inside `train`, in the same thread."
            )
        self._callbacks.add(callback)
        return callback

    def _check_same_terms(self, result: Certified) -> None:
        """Refuse a training whose confidence or `choices` differs from that of the first."""
        self._first = self._first or result
        if (result.confidence, result.choices) != (self._first.confidence, self._first.choices):
            raise ValueError(
                "The trainings differ in `confidence` or `choices`, so the lowest of their "
                "certificates need not hold. Give every RiskCertificate of a search the same."
            )


def certificate_callbacks(trainer: Any) -> list[RiskCertificate]:
    """Return the `RiskCertificate`s among a Trainer's callbacks."""
    return [one for one in getattr(trainer, "callbacks", ()) if isinstance(one, RiskCertificate)]


def check_start(start: float) -> None:
    """Refuse a first noise that lies outside the grid."""
    if not GRID[0] <= start <= GRID[-1]:
        raise ValueError(
            f"`start` is {start:g}, but a search for `{RISK_KEY}` has only the noises from "
            f"{GRID[0]:g} to {GRID[-1]:g}. Start among them, or scale the noise inside `train`."
        )


def conclusion(best: CertifiedModel) -> str:
    """Return the lines that end a search."""
    choices = exact_count(best.choices).replace(",", "_")
    return (
        f"find_noise found the lowest certificate at the noise {best.noise:g}.\n{best}\n"
        "That holds for the weights of that one training, which are in `certified.weights` of the "
        f"result. A new run at this noise needs a certificate of its own: with `choices={choices}` "
        "if it repeats the seed, and with more if it adds a seed to choose from."
    )


def _check_has_ended(result: Certified) -> None:
    """Refuse a fit that has not got as far as its certificate."""
    if math.isnan(result.risk):
        raise ValueError(
            "The fit in `train` has ended without a certificate, as after an interrupt. Let it "
            "run to its end."
        )


def _forecast_step(result: Certified) -> float:
    """The step in log(noise) to where the information should be near that of the lowest value.

    It assumes that the information falls with the square of the noise. Pushing it far below the
    constants would gain little.
    """
    fold_sizes = even_fold_sizes(result.n, result.run.settings["num_folds"])
    constants = sum(budget_constants(fold_sizes, result.confidence, result.choices))
    wanted = max(_INFORMATION_NEAR_LOWEST, constants)
    # A sum of `llr` with mean m has a variance of about 2m, and may be negative. This solves
    # llr² = m² + 2m for m, in a form that keeps its digits for a small `llr`.
    llr = abs(result.information) * result.n
    mean_llr = llr * (llr / (1 + math.hypot(1, llr)))
    return log_factor(math.sqrt(mean_llr / result.n / wanted))


def _host_copy(value: Any) -> Any:
    """A copy of an entry of a `state_dict()`, which may also hold objects other than tensors."""
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
