"""Where values and messages go: the loggers, TensorBoard's charts, and the terminal."""

import logging
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_cmi._base.errors import AssumptionWarning
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.namespaces import classes
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._keyed import interval_keys
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK

_LOG = logging.getLogger("pytorch_lightning.lightning_cmi")
_DIVERGED = "Training has diverged: weights or gradients are not finite, so the bounds are NaN. Lower the learning rate."


def state_folder(trainer: Any) -> str | None:
    """That of the first logger that has one. For loggers that keep none, it is beside their checkpoints' folder."""
    for logger in trainer.loggers:
        if logger.log_dir:
            return logger.log_dir
    for logger in trainer.loggers:
        if (version := logger.version) not in (None, ""):
            version = version if isinstance(version, str) else f"version_{version}"
            return f"{logger.save_dir or trainer.default_root_dir}/{logger.name}/{version}"
    return None


class Dashboard:
    """Writes to the loggers directly: ``self.log`` could not write the last value, and would add to the user's rows."""

    def __init__(
        self, trainer: Any, owner: str, metrics: RunMetrics, warned: Sequence[str]
    ) -> None:
        self._trainer, self._owner = trainer, owner
        #: Every warning of the run, those of earlier fits too.
        self.warned = list(warned)
        boards = [
            logger
            for logger in trainer.loggers
            if isinstance(logger, classes("loggers.TensorBoardLogger"))
        ]
        self._writers = [logger.experiment for logger in boards] if trainer.is_global_zero else []
        self._said: set[str] = set()
        self._keys: set[str] = set()
        self._written = (-1, 0)  # the step and the epoch of the last values
        every = trainer.log_every_n_steps
        # A run too short for two points at the Trainer's interval gets a point at every step.
        self._intervals = [1 if 0 <= trainer.estimated_stepping_batches < 2 * every else every]
        for checkpoint in trainer.checkpoint_callbacks:
            if getattr(checkpoint, "monitor", None) in metrics.names:
                self._intervals.append(internals.checkpoint_interval(checkpoint))
        for message in warned:  # a resumed run has a new event file
            self._is_new(message, "warnings")

    def add_charts(self, collections: Sequence[RunMetrics]) -> None:
        """Lay out TensorBoard's custom charts. It takes one layout a run, so this is for all callbacks together."""
        declared = [key for metrics in collections for key in metrics.declared if key.has_interval]
        keys = [key.name for key in declared if not key.needs_runs]
        layout: dict[str, Any] = {}
        if RISK.name in keys:
            keys.remove(RISK.name)
            layout["Test error"] = {
                "Bound, training error and held-out error": [
                    "Multiline",
                    [f"{key.name}$" for key in ERRORS],
                ],
                "Bound with its 95% interval": ["Margin", [RISK.name, *interval_keys(RISK.name)]],
            }
        if keys or not layout:
            charts = {
                "All bounds": ["bound/.*", "gap$"],
                "Without the baselines": [f"{x}$" for x in [*keys, "gap"]],
            }
            layout["Generalization bounds"] = {
                title: ["Multiline", tags] for title, tags in charts.items()
            }
            layout["95% intervals"] = {
                key.split("/")[1]: ["Margin", [key, *interval_keys(key)]] for key in keys
            }
        for writer in self._writers:
            writer.add_custom_scalars(layout)

    def is_due(self) -> bool:
        """Whether the step that has just ended is a logging step."""
        return any(every and self._trainer.global_step % every == 0 for every in self._intervals)

    def publish(self, values: Mapping[str, Tensor], exposure: Tensor | None = None) -> None:
        """Write the values, each once a step, and make them readable for other callbacks."""
        metrics, step = self._trainer.callback_metrics, self._step
        for key in self._keys - values.keys():
            metrics.pop(key, None)
        metrics.update(values)
        if step != self._written[0]:
            self._keys, self._written = set(), (step, self._trainer.current_epoch)
        new = {key: float(value) for key, value in values.items() if key not in self._keys}
        self._keys = set(values)
        for logger in self._trainer.loggers if new else ():
            # Elsewhere `epoch` is a curve of the user's own, which must get no more points.
            epoch = (
                {"epoch": self._written[1]}
                if isinstance(logger, classes("loggers.CSVLogger"))
                else {}
            )
            logger.log_metrics(new | epoch, step=step)
        for writer in (
            self._writers if exposure is not None and bool(exposure.isfinite().all()) else ()
        ):
            writer.add_histogram("exposure", exposure, step, bins=[k / 32 for k in range(33)])

    def say(self, message: str) -> None:
        """Tell the user something, once."""
        if self._is_new(message, "notes") and self._trainer.is_global_zero:
            _LOG.info(message)

    def warn(self, message: str, category: type[Warning] = AssumptionWarning) -> None:
        """Warn once, and keep the warning with the run."""
        if self._is_new(message, "warnings") and message not in self.warned:
            self.warned.append(message)
            if self._trainer.is_global_zero:
                warnings.warn(message, category, stacklevel=2)

    def warn_of(self, broken: Iterable[str], diverged: bool) -> None:
        """Warn of broken conditions, and of divergence."""
        for message in broken:
            self.warn(message)
        if diverged:
            self.warn(_DIVERGED, UserWarning)

    def _is_new(self, message: str, kind: str) -> bool:
        if message in self._said:
            return False
        self._said.add(message)
        for writer in self._writers:
            # Indented, it is a code block: names from the user's model are not read as Markdown.
            text = textwrap.indent(
                "\n".join(textwrap.fill(line, 110) for line in message.splitlines()), "    "
            )
            writer.add_text(f"{self._owner} {kind}/{len(self._said)}", text, self._step)
        return True

    @property
    def _step(self) -> int:
        return max(self._trainer.global_step - 1, 0)
