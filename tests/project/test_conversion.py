"""The script that measures the edits of docs/converting.md, on made-up images.

test_docs.py runs the page itself.
"""

import logging
import re
import sys

import torch

from examples import conversion


def test_the_last_row_has_every_edit(monkeypatch, capsys, request):
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    generator = torch.Generator().manual_seed(0)
    data = (
        torch.randint(256, (200, 1, 28, 28), generator=generator),
        torch.randint(10, (200,), generator=generator),
    )
    monkeypatch.setattr(conversion, "load", lambda name, folder: data)
    monkeypatch.setitem(conversion.EDITS, "large-batches", {"batch_size": 20})
    options = "--examples 40 --epochs 1 --seeds 1 --target 0.3 --rows none hidden-batches"
    monkeypatch.setattr(sys, "argv", ["conversion", *options.split()])
    conversion.main()
    before, after = capsys.readouterr().out.splitlines()
    assert before.startswith("none: test errors")
    assert (
        0.1 < float(re.match(r"hidden-batches: .* bound/tv ([\d.]+), .* found in", after)[1]) < 0.5
    )
