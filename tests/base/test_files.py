"""Every file is written whole or not at all, and where its path says."""

import errno
import os
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning as pl
import torch
from fsspec.implementations.memory import MemoryFile

from lightning_cmi import CMIBound, LeaveOneOutBound, UnsupportedSetupError, pool_runs
from lightning_cmi._base.files import write_file
from lightning_cmi._callbacks.handover import Handover
from lightning_cmi._cli import main
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.setups import Module, Setup, fit, mlp

SETUP = Setup(lambda: mlp().double())


def no_space(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def fill_disk(monkeypatch):
    return lambda: monkeypatch.setattr(os, "fsync", no_space)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_write_that_fails_part_way_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    write_file(tmp_path / "file", b"good")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"file could not be written.*unchanged") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            write_file(tmp_path / "file", bytes(1000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and contents(tmp_path) == {tmp_path / "file": b"good"}


def test_a_remote_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    name = f"{tmp_path}/a::b[1]/file"
    write_file(f"memory://{name}", b"good")
    monkeypatch.setattr(MemoryFile, "write", no_space)
    with pytest.raises(OSError, match="No space left"):
        write_file(f"memory://{name}", b"new")
    assert fsspec.filesystem("memory").cat_file(name) == b"good"


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("folder", ["a::b", "lr=0.1*2", "[1]"])
def test_a_name_is_taken_literally(tmp_path, scheme, folder):
    write_file(f"{scheme}{tmp_path}/{folder}/file", b"here")
    assert contents(tmp_path) == {tmp_path / folder / "file": b"here"}


def test_a_link_and_the_permissions_stay(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_file(link, b"new")
    assert (
        link.is_symlink() and real.read_bytes() == b"new" and real.stat().st_mode & 0o777 == 0o600
    )


def test_a_device_is_written_to_and_not_replaced():
    write_file(os.devnull, b"nothing")
    assert Path(os.devnull).is_char_device()


def test_a_logger_folder_with_two_colons_gets_both_states(tmp_path):
    callbacks = [CMIBound(), LeaveOneOutBound(loss=bounded_loss)]
    fit(SETUP, None, callbacks=callbacks, logger=pl.loggers.CSVLogger(tmp_path, "Net::wide", 0))
    assert [path.name for path in tmp_path.iterdir()] == ["Net::wide"]
    assert pool_runs([tmp_path / "Net::wide" / "version_0"]) == pool_runs(callbacks)


def test_a_continued_fit_on_a_full_disk_leaves_the_earlier_state(tmp_path, fill_disk):
    module, train, held_out = SETUP.build()
    trainer = SETUP.make_trainer(
        [callback := CMIBound(held_out)], logger=pl.loggers.CSVLogger(tmp_path, "", "run")
    )
    trainer.fit(module, SETUP.make_loader(train))
    before = pool_runs([tmp_path / "run"])
    fill_disk()
    trainer.fit_loop.max_epochs = 3
    with pytest.raises(OSError, match=r"cmi_bound\.json could not be written \(No space left"):
        trainer.fit(module, SETUP.make_loader(train))
    assert pool_runs([tmp_path / "run"]) == before != pool_runs([callback])


@pytest.mark.parametrize(
    "option", ["--csv=a.csv", "--latex=a.tex", "--figure=a.svg", "--tradeoff=a.svg"]
)
def test_a_table_on_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch, fill_disk, option):
    monkeypatch.chdir(tmp_path)
    fit(
        SETUP, LeaveOneOutBound(loss=bounded_loss), logger=pl.loggers.CSVLogger(tmp_path, "", "run")
    )
    Path(option.partition("=")[2]).write_bytes(b"good")
    before = contents(tmp_path)
    fill_disk()
    with pytest.raises(SystemExit, match="No space left"):
        main(["table", "run", option])
    assert contents(tmp_path) == before


def test_the_handover_is_whole_or_absent(fill_disk):
    (handover := Handover()).leave({"fit": 1})
    fill_disk()
    with pytest.raises(OSError, match="No space left"):
        handover.leave({"fit": 2})
    assert handover.collect() == {"fit": 1}


class Refused(Module):
    """Is refused in its third step."""

    def training_step(self, batch, batch_idx):
        if self.global_step == 2:
            with torch.no_grad():
                self.net[0].bias.add_(1)
        return super().training_step(batch, batch_idx)


def raising(error):
    def on_save_checkpoint(self, checkpoint):
        raise error

    return type("Raising", (Refused,), {"on_save_checkpoint": on_save_checkpoint})


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Refused, "No space left"),
        (raising(TypeError("no pickle")), "no pickle"),
        (raising(KeyError()), "above"),
    ],
)
def test_a_rescue_that_fails_does_not_hide_the_refusal(tmp_path, fill_disk, module, reason):
    fill_disk()
    callbacks = [CMIBound(), LeaveOneOutBound(loss=bounded_loss)]
    with pytest.raises(
        UnsupportedSetupError, match=rf"(?s)net\.0\.bias.*could not be saved.*{reason}"
    ):
        fit(Setup(module=module), None, callbacks=callbacks, default_root_dir=tmp_path)
    assert contents(tmp_path) == {} and [callback._fit for callback in callbacks] == [None, None]


def test_a_rescue_goes_where_its_message_says(tmp_path):
    with pytest.raises(
        UnsupportedSetupError, match=r"ckpt_path='.*Net::wide/version_0/stopped-step=2\.ckpt'"
    ):
        fit(
            Setup(module=Refused), CMIBound(), logger=pl.loggers.CSVLogger(tmp_path, "Net::wide", 0)
        )
    path = f"{tmp_path}/Net::wide/version_0/stopped-step=2.ckpt"
    assert fit(Setup(), None, ckpt_path=path).global_step > 2
