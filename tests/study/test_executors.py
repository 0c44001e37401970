"""Whoever runs a study, and whatever befalls it, the result is that of the undisturbed one."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_cmi._cli import main
from lightning_cmi.study import read_report
from tests.helpers import toys
from tests.helpers.processes import running

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_threads(undisturbed, tmp_path):
    with ThreadPoolExecutor(4) as executor:
        assert toys.study().run(tmp_path, executor=executor) == undisturbed[1]


def test_a_lambda_cannot_go_to_a_process(tmp_path):
    with pytest.raises(TypeError, match="max_workers=0"):
        toys.study(module=lambda: toys.Net()).run(tmp_path)


@posix
def test_a_local_worker_and_then_the_study_are_killed(undisturbed, tmp_path, log, monkeypatch):
    psutil = pytest.importorskip("psutil")
    monkeypatch.setenv("TOY_FATES", '{"3": "die", "6": "hang"}')
    folder = tmp_path / "study"
    (tmp_path / "study.yaml").write_text(toys.YAML)
    with running(
        main, ["study", str(tmp_path / "study.yaml"), f"--folder={folder}", "--max_workers=1"]
    ) as study:
        wait_until(
            lambda: (
                study.exitcode
                or (len(toys.trained(log)), len(list(folder.glob("runs/*.npz")))) == (6, 4)
            )
        )
        worker = psutil.Process(toys.trained(log)[-1])

    def worker_is_gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(worker_is_gone)
    assert "worker process died" in (folder / "failures/n12-supersample0-run2.txt").read_text()
    assert toys.study().run(folder, max_workers=0) == undisturbed[1]
    assert len(toys.trained(log)) == 12


@posix
def test_a_dask_cluster_loses_a_worker(undisturbed, tmp_path, log, forkserver):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "study.yaml").write_text(toys.YAML)
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=str(tmp_path),
        env={"TOY_LOG": str(log), "TOY_FATES": '{"3": "die"}'},
    ) as cluster:
        options = [
            f"--folder={tmp_path / 'study'}",
            f"--dask_scheduler={cluster.scheduler_address}",
        ]
        main(["study", str(tmp_path / "study.yaml"), *options])
    assert len(set(toys.trained(log))) == 2  # Dask replaced the worker and ran its jobs again
    assert read_report(tmp_path / "study") == undisturbed[1]
