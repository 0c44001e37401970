import shutil

import pytest

from tests.supersample import toys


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
