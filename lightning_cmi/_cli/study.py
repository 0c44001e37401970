"""Run a supersample study from a YAML file, or finish one that was begun."""

import argparse
import contextlib
import os
import sys
from typing import Any

from lightning_cmi.study import Study


def add_arguments(parser: Any) -> None:
    parser.add_argument("config", help="the study's YAML file")
    overrides = parser.add_argument(
        "overrides",
        nargs=argparse.REMAINDER,
        help="settings that replace the file's, such as --k2=50 --max_workers=4",
    )
    overrides.required = False


def run(arguments: Any) -> None:
    from lightning_cmi._cli._study_config import read_config

    sys.path.insert(
        0, os.getcwd()
    )  # class paths are found as under `python -m`, here and in local workers
    config = read_config(arguments.config, arguments.overrides or [])
    folder, max_workers, scheduler = (
        config.pop(name) for name in ("folder", "max_workers", "dask_scheduler")
    )
    study = Study(**config)
    with contextlib.ExitStack() as stack:
        executor = None
        if scheduler is not None:
            from distributed import Client

            executor = stack.enter_context(Client(scheduler)).get_executor(pure=False)
        print(study.run(folder, executor=executor, max_workers=max_workers))
