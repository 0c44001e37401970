"""The last stage of the flow: values and messages go to the loggers, TensorBoard and the terminal.

Each callback makes one ``Dashboard`` for a fit, and hands it the metrics' values at each report.
"""

import logging
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_cmi._base.errors import AssumptionWarning
from lightning_cmi._base.history import History
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.charts import tensorboard_layout
from lightning_cmi._lightning.clean_line import clean_line
from lightning_cmi._lightning.namespaces import classes
from lightning_cmi.metrics._collection import RunMetrics

DIVERGED = (
    "Training has diverged: weights or gradients are not finite, so the bounds are NaN. "
    "Lower the learning rate."
)
_LOG = logging.getLogger("pytorch_lightning.lightning_cmi")
#: Equal bins from 0 to 1. TensorBoard's own are logarithmic, and so too coarse near 1.
_EXPOSURE_BINS = [edge / 32 for edge in range(33)]
#: Messages are wrapped at this many characters, since TensorBoard does not wrap a code block.
_TEXT_WIDTH = 110
#: The default of ``log_every_n_steps``.
_LIGHTNINGS_INTERVAL = 50


def state_folder(trainer: Any) -> str | None:
    """The folder for a callback's final state: that of the first logger that has one.

    If no logger keeps a folder, it is the one that holds the folder of their checkpoints.
    """
    for logger in trainer.loggers:
        if logger.log_dir:
            return logger.log_dir
    for logger in trainer.loggers:
        version = logger.version
        if version not in (None, ""):
            version = version if isinstance(version, str) else f"version_{version}"
            return f"{logger.save_dir or trainer.default_root_dir}/{logger.name}/{version}"
    return None


class Dashboard:
    """Writes one callback's values, notes and warnings during one fit.

    It writes to the loggers directly. Lightning's ``self.log`` could not write the last value, and
    would add to the user's own rows.

    Args:
        trainer: The fit's Trainer.
        owner: The name of the callback.
        metrics: The callback's metrics, for the names of their keys and their count of updates.
        history: The run's history, which gets every value that is published.
        warned: The warnings of the run's earlier fits, which are not given again.

    Attributes:
        warned: Every warning of the run so far.
    """

    def __init__(
        self, trainer: Any, owner: str, metrics: RunMetrics, history: History, warned: Sequence[str]
    ) -> None:
        self._trainer = trainer
        self._owner = owner
        self._metrics = metrics
        self._history = history
        self.warned = list(warned)
        self._writers = _tensorboard_writers(trainer)
        self._intervals = _report_intervals(trainer, metrics)
        self._messages: set[str] = set()  # the notes and warnings of this fit
        # The keys, the step and the epoch of the values that were published last.
        self._last_keys: set[str] = set()
        self._last_step = -1
        self._last_epoch = 0
        for message in warned:  # a resumed run has a new event file, which should show them too
            self._record(message, "warnings")

    def add_charts(self, collections: Sequence[RunMetrics]) -> None:
        """Lay out TensorBoard's custom charts, for all callbacks: a run takes only one layout."""
        for writer in self._writers:
            writer.add_custom_scalars(tensorboard_layout(collections))

    def is_due(self) -> bool:
        """Whether the step that has just ended is a logging step."""
        return any(self._trainer.global_step % interval == 0 for interval in self._intervals)

    def publish(self, values: Mapping[str, Tensor], exposure: Tensor | None = None) -> None:
        """Write the values, each once a step, and put them into ``trainer.callback_metrics``.

        Args:
            values: A scalar for each key.
            exposure: For a histogram, how far the run gives each member away, (num_pairs,).
        """
        callback_metrics = self._trainer.callback_metrics
        for key in self._last_keys - values.keys():  # such a key is no longer defined
            callback_metrics.pop(key, None)
        callback_metrics.update(values)
        numbers = {key: float(value) for key, value in values.items()}
        self._history.add(self._metrics.updates, numbers)

        step = self._step
        if step != self._last_step:
            self._last_keys = set()
            self._last_step = step
            self._last_epoch = self._trainer.current_epoch
        new = {key: value for key, value in numbers.items() if key not in self._last_keys}
        self._last_keys = set(values)
        if new:
            self._log(new)
        if exposure is not None and exposure.isfinite().all():
            for writer in self._writers:
                writer.add_histogram("exposure", exposure, step, bins=_EXPOSURE_BINS)

    def say(self, message: str) -> None:
        """Tell the user something, once in a fit."""
        if message in self._messages:
            return
        self._record(message, "notes")
        if self._trainer.is_global_zero:
            with clean_line(self._trainer):
                _LOG.info(message)

    def warn(self, message: str, category: type[Warning] = AssumptionWarning) -> None:
        """Warn once in a run, and keep the warning with the run."""
        if message in self._messages:
            return
        self._record(message, "warnings")
        self.warned.append(message)
        if self._trainer.is_global_zero:
            with clean_line(self._trainer):
                warnings.warn(message, category, stacklevel=2)

    def warn_of(self, broken: Iterable[str]) -> None:
        """Warn of each of some broken conditions."""
        for message in broken:
            self.warn(message)

    def _log(self, values: dict[str, float]) -> None:
        """Write one row to every logger."""
        for logger in self._trainer.loggers:
            row = dict(values)
            # In other loggers `epoch` is a curve of the user's own, which must get no more points.
            if isinstance(logger, classes("loggers.CSVLogger")):
                row["epoch"] = self._last_epoch
            logger.log_metrics(row, step=self._last_step)

    def _record(self, message: str, kind: str) -> None:
        """Remember a message, and show it in TensorBoard's text tab, under ``kind``."""
        self._messages.add(message)
        wrapped = "\n".join(textwrap.fill(line, _TEXT_WIDTH) for line in message.splitlines())
        # In a code block, names from the user's model are not read as Markdown.
        code_block = textwrap.indent(wrapped, "    ")
        for writer in self._writers:
            writer.add_text(f"{self._owner} {kind}/{len(self._messages)}", code_block, self._step)

    @property
    def _step(self) -> int:
        """The number of the last update, counted from 0 as in Lightning's own logs."""
        return max(self._trainer.global_step - 1, 0)


def _tensorboard_writers(trainer: Any) -> list[Any]:
    """The ``SummaryWriter`` of each TensorBoard logger. Only the first process has any."""
    if not trainer.is_global_zero:
        return []
    kinds = classes("loggers.TensorBoardLogger")
    return [logger.experiment for logger in trainer.loggers if isinstance(logger, kinds)]


def _report_intervals(trainer: Any, metrics: RunMetrics) -> list[int]:
    """The steps between the Trainer's logs, and between checkpoints that monitor our keys."""
    intervals = [_logging_interval(trainer)]
    for checkpoint in trainer.checkpoint_callbacks:
        if getattr(checkpoint, "monitor", None) in metrics.names:
            intervals.append(internals.checkpoint_interval(checkpoint))
    return [interval for interval in intervals if interval]  # 0 means never


def _logging_interval(trainer: Any) -> int:
    """``log_every_n_steps``, or less in a run that is too short for two points at that interval."""
    asked, updates = trainer.log_every_n_steps, trainer.estimated_stepping_batches
    is_too_short = 0 <= updates < 2 * asked
    if not is_too_short:
        return asked
    # Lightning's default is nobody's choice, so such a run gets a whole curve. But a user who has
    # raised the interval must not pay for more reports.
    return 1 if asked == _LIGHTNINGS_INTERVAL else max(1, updates // 2)
