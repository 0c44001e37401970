"""A user's key that MLflow's file store cannot hold beside ours."""

from pathlib import Path

import pytest
from pytorch_lightning.loggers import MLFlowLogger

from lightning_cmi import CMIBound, LeaveOneOutBound, UnsupportedSetupError
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.setups import Module, Setup, fit


class FileStore(MLFlowLogger):
    """Needs no mlflow, and keeps keys as its file store does: as paths."""

    name, version, experiment = "experiment", "run", None

    def __init__(self, folder):
        self._tracking_uri = f"file:{folder}"

    def log_metrics(self, metrics, step=None):
        for key in metrics:
            (file := Path(self.save_dir, "metrics", key)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")

    def log_hyperparams(self, params):
        pass

    def finalize(self, status):
        pass


def train(key, first_step, logger):
    class Logs(Module):
        def training_step(self, batch, batch_idx):
            if self.global_step >= first_step:
                self.log(key, 0.5)
            return super().training_step(batch, batch_idx)

    callbacks = [CMIBound(), LeaveOneOutBound(loss=bounded_loss)]
    fit(Setup(module=Logs), None, callbacks=callbacks, logger=logger, log_every_n_steps=1)


@pytest.mark.parametrize(
    ("key", "first_step"),
    [
        ("risk", 0),
        ("risk", 4),
        ("bound", 0),
        ("pathwise", 4),
        ("diagnostics", 0),
        ("bound/tv/mine", 4),
    ],
)
def test_a_clash_is_named_whichever_key_comes_first(tmp_path, key, first_step):
    with pytest.raises(
        UnsupportedSetupError, match=rf"(?s)You log `{key}`.*Rename your key.*not lost"
    ):
        train(key, first_step, FileStore(tmp_path))


def test_the_renamed_key_is_stored_beside_ours(tmp_path):
    train("risk/mine", 0, logger := FileStore(tmp_path))
    assert {"mine", "bound"} <= {file.name for file in (tmp_path / "metrics" / "risk").iterdir()}
    assert "log_metrics" not in vars(logger)
