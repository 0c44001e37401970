"""The wheel, built from a copy of the project without the network."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: As after a plain `pip install`: no extras, and only one of Lightning's two packages.
USE = """
import gc, sys
gc.disable()  # it would take a fifth of the time of the imports
sys.path.insert(0, sys.argv[1])
import pytorch_lightning  # it takes whichever extras are installed, so they are hidden only now

extras = ["lightning", "matplotlib", "scipy", "jsonargparse", "sklearn", "pooch"]
sys.modules.update({name: None for name in [*extras, *sys.modules] if name.split(".")[0] in extras})
import lightning_cmi

sys.path.append(sys.argv[2])  # last, so that only the tests come from there
from tests.helpers.setups import Setup, fit

print(fit(Setup(), lightning_cmi.CMIBound()).callback_metrics["bound/tv"].item())
ours = [module for name, module in sys.modules.items() if name.startswith("lightning_cmi")]
print(*(module.__file__ for module in ours), sep="\\n")
"""


def run(*arguments, cwd):
    child = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def test_the_wheel_holds_the_whole_package_and_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("lightning_cmi", "examples", "tests"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        path.relative_to(source).as_posix()
        for path in source.glob("lightning_cmi/**/*")
        if path.is_file()
    }
    run("-m", "build", "--wheel", "--no-isolation", cwd=source)

    with zipfile.ZipFile(next(source.glob("dist/*-py3-none-any.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(site)
    assert (
        {name for name in names if ".dist-info/" not in name}
        == expected
        > {"lightning_cmi/py.typed"}
    )
    assert any(name.endswith("/LICENSE") for name in names)

    value, *files = run("-I", "-c", USE, site, source, cwd=tmp_path).splitlines()
    assert 0 < float(value) < 1
    assert len(files) > 30 and all(Path(file).is_relative_to(site) for file in files)
