"""Sphinx settings. Build with `sphinx-build -W docs docs/_build`."""

project = "lightning-cmi"
extensions = ["myst_parser"]
html_theme = "furo"
exclude_patterns = ["_build"]
myst_heading_anchors = 3
