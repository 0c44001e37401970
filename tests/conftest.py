import logging
import os
import shutil
from unittest import mock

import pytest
import torch

from lightning_cmi._lightning import assumptions
from tests.helpers import device, toys


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda", "mps"], help="run the exactness tests there, in float32")


def pytest_collection_modifyitems(config, items):
    if device.chosen:
        items[:] = [item for item in items if item.get_closest_marker("exactness")]


def pytest_configure(config):
    device.chosen = config.getoption("--device", None)
    if device.name() != "cpu":  # training must be bit-identical with and without the callback
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
    config.addinivalue_line("markers", "exactness: compares with the oracle, also under --device")
    torch.set_num_threads(1)
    for message in (
        ".*many workers",
        ".*logging interval",
        ".*LeafSpec",
        "`torch.jit.script",
        ".*returned `None`",
        ".*resuming from a checkpoint that ended before",
        ".*no `validation_step`",
        ".*exists and is not empty",
        ".*in eval mode at the start",
    ):
        config.addinivalue_line("filterwarnings", f"ignore:{message}")
    config.addinivalue_line("filterwarnings", "error::lightning_cmi.AssumptionWarning")


@pytest.fixture(autouse=True)
def _fresh_process_state():
    assumptions.finished_weights.clear()
    with mock.patch.dict(os.environ):  # Lightning leaves its seed and its ports there
        yield


@pytest.fixture
def said():
    """The messages that the callback prints."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("pytorch_lightning.lightning_cmi")
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The folder and the report of the toy study, run in this process."""
    folder = tmp_path_factory.mktemp("undisturbed")
    return folder, toys.study().run(folder, max_workers=0)


@pytest.fixture
def finished(undisturbed, tmp_path):
    """A copy of that folder."""
    return shutil.copytree(undisturbed[0], tmp_path / "finished")


@pytest.fixture
def log(undisturbed, tmp_path, monkeypatch):
    """The file in which each run of a toy notes its process."""
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "log"))
    return tmp_path / "log"
