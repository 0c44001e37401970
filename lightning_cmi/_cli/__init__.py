"""The `lightning-cmi` command.

Each subcommand is a module with a one-line docstring, ``add_arguments(parser)`` and ``run(arguments)``.
"""

import io
import sys

from lightning_cmi._cli import report, study, table

SUBCOMMANDS = {"study": study, "report": report, "table": table}


def main(argv: list[str] | None = None) -> None:
    """Run one subcommand. Bad input ends in a message and exit status 1, or 2 for a bad command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # a console may lack the letters of a name or a formula
    try:
        from jsonargparse import ArgumentParser
    except ImportError:
        sys.exit(
            'lightning-cmi: error: the command needs the `cli` extra. In the source folder: pip install ".[cli]"'
        )

    parser = ArgumentParser(
        prog="lightning-cmi", description="Information-theoretic generalization bounds."
    )
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    subcommands = parser.add_subcommands()
    for name, module in SUBCOMMANDS.items():
        subparser = ArgumentParser(description=module.__doc__)
        module.add_arguments(subparser)
        subcommands.add_subcommand(name, subparser, help=module.__doc__)
    arguments = parser.parse_args(argv)
    try:
        SUBCOMMANDS[arguments.subcommand].run(arguments[arguments.subcommand])
    except (ValueError, TypeError, OSError, RuntimeError, ImportError) as error:
        if arguments.traceback:
            raise
        sys.exit(f"lightning-cmi: error: {_explained(error)}")
    except KeyboardInterrupt:
        sys.exit("lightning-cmi: interrupted")


def _explained(error: Exception) -> str:
    if not isinstance(error, UnicodeEncodeError):
        return str(error)
    return (
        f"{error.object!a} has letters that the locale's encoding, {error.encoding}, lacks. Set the "
        "environment variable PYTHONUTF8=1, or use a name without them."
    )
