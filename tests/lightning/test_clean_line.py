"""Messages start on a line of their own, under either progress bar."""

import io
import logging
import re
import sys

import pytest
from pytorch_lightning.callbacks import RichProgressBar, TQDMProgressBar

from lightning_cmi import CMIBound
from tests.helpers.setups import Setup, fit


def shown(line):
    """What a terminal shows of a line that has carriage returns and Rich's escape codes."""
    after_last_erasure = line.split("\x1b[2K")[-1]
    screen = ""
    for part in re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", after_last_erasure).split("\r"):
        screen = part + screen[len(part) :]
    return screen.rstrip()


@pytest.mark.parametrize("kind", ["tqdm", "rich"])
def test_notes_and_the_closing_table_do_not_run_into_the_bar(kind, said, monkeypatch, request):
    terminal = io.StringIO()
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    if kind == "rich":
        rich = pytest.importorskip("rich")
        request.addfinalizer(rich.reconfigure)
        bar = RichProgressBar(console_kwargs={"file": terminal, "force_terminal": True})
    else:
        bar = TQDMProgressBar()
    # As Lightning's own handler does, this one holds the stream from before Rich redirects it.
    handler = logging.StreamHandler(terminal)
    logger = logging.getLogger("pytorch_lightning.lightning_cmi")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, handler])

    fit(Setup(), CMIBound(), callbacks=[bar], enable_progress_bar=True, max_epochs=1)
    lines = [shown(line) for line in terminal.getvalue().split("\n")]
    assert len(said) >= 2 and all(message.splitlines()[0] in lines for message in said)
    last_of_table = lines.index(said[-1].splitlines()[-1])
    assert any("Epoch 0" in line for line in lines[last_of_table:])  # the bar has come back
