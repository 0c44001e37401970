"""The `lightning-cmi` command, which parses its arguments and runs one subcommand.

Each subcommand is a module with `HELP`, `add_arguments(parser)` and `run(arguments)`.
"""

import io
import sys

from lightning_cmi._cli import report, study, table

SUBCOMMANDS = {"study": study, "report": report, "table": table}
#: What bad input, a missing file, a failed run or a missing extra raises. These end in a message.
_EXPECTED_ERRORS = (ValueError, TypeError, OSError, RuntimeError, ImportError)


def main(argv: list[str] | None = None) -> None:
    """Run one subcommand.

    Bad input ends in a message and exit status 1, and a bad command line in exit status 2.

    Args:
        argv: The arguments after the command's name. By default those of the process.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console may lack the letters of a name or a formula.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from jsonargparse import ArgumentParser
    except ImportError:
        sys.exit(
            "lightning-cmi: error: the command needs the `cli` extra. In the source folder: "
            'pip install ".[cli]"'
        )

    parser = ArgumentParser(
        prog="lightning-cmi", description="Information-theoretic generalization bounds."
    )
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    subcommands = parser.add_subcommands()
    for name, module in SUBCOMMANDS.items():
        subparser = ArgumentParser(description=module.HELP)
        module.add_arguments(subparser)
        subcommands.add_subcommand(name, subparser, help=module.HELP)
    arguments = parser.parse_args(argv)
    chosen = arguments.subcommand
    try:
        SUBCOMMANDS[chosen].run(arguments[chosen])
    except _EXPECTED_ERRORS as error:
        if arguments.traceback:
            raise
        sys.exit(f"lightning-cmi: error: {_message(error)}")
    except KeyboardInterrupt:
        sys.exit("lightning-cmi: interrupted")


def _message(error: Exception) -> str:
    """The error's own text, or advice if the locale cannot encode a name."""
    if not isinstance(error, UnicodeEncodeError):
        return str(error)
    return (
        f"{error.object!a} has letters that the locale's encoding, {error.encoding}, lacks. Set "
        "the environment variable PYTHONUTF8=1, or use a name without them."
    )
