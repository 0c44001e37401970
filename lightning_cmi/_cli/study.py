"""`lightning-cmi study`: builds a `Study` from a YAML file, runs it, and prints its report."""

import argparse
import contextlib
import os
import sys
from typing import Any

from lightning_cmi.study import Study

HELP = "Run a supersample study from a YAML file, or finish one that was begun."


def add_arguments(parser: Any) -> None:
    """Declare the subcommand's arguments."""
    parser.add_argument("config", help="the study's YAML file")
    overrides = parser.add_argument(
        "overrides",
        nargs=argparse.REMAINDER,
        help="settings that replace the file's, such as --k2=50 --max_workers=4",
    )
    overrides.required = False


def run(arguments: Any) -> None:
    """Train the runs that the study's folder lacks, locally or on a Dask cluster."""
    # This imports jsonargparse, so `main` must first have checked that it is installed.
    from lightning_cmi._cli._study_config import read_config

    # Class paths are then found as under `python -m`, here and in local workers.
    sys.path.insert(0, os.getcwd())
    config = read_config(arguments.config, arguments.overrides or [])
    folder = config.pop("folder")
    max_workers = config.pop("max_workers")
    scheduler = config.pop("dask_scheduler")
    study = Study(**config)
    with contextlib.ExitStack() as stack:
        executor = None
        if scheduler is not None:
            from distributed import Client

            client = stack.enter_context(Client(scheduler))
            executor = client.get_executor(pure=False)
        print(study.run(folder, executor=executor, max_workers=max_workers))
