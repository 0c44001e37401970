"""Which packages are Lightning's.

Code that has to tell the user's functions and classes from Lightning's own asks here. The name
``lightning`` needs care, since it may belong to a file or a folder of the user.
"""

import importlib.util
from pathlib import Path


def has_lightning_package() -> bool:
    """Whether ``import lightning`` would give Lightning's own package.

    This imports nothing, so that no file of the user runs.
    """
    spec = importlib.util.find_spec("lightning")
    if spec is None:
        return False
    folders = spec.submodule_search_locations or []  # a single file has none
    return any(Path(folder, "pytorch", "trainer", "trainer.py").is_file() for folder in folders)


#: The top-level packages whose code is Lightning's.
LIGHTNING_PACKAGES = ["pytorch_lightning", "lightning_fabric"]
if has_lightning_package():
    LIGHTNING_PACKAGES.append("lightning")
