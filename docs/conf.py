"""Sphinx settings. Build with `sphinx-build -W docs docs/_build`, which needs no network."""

import builtins
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent
sys.path[:0] = [str(DOCS / "_extensions"), str(DOCS.parent)]

project = "lightning-cmi"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    # These three are in `_extensions`.
    "external_links",
    "mathml",
    "public_names",
]
exclude_patterns = ["_build"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_default_options = {
    "members": True,
    "show-inheritance": True,
    # Show what a class inherits from our own private bases, but nothing from these classes.
    "inherited-members": "BaseException, Callback, Metric, Module, Optimizer, Sampler",
}
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autosummary_generate = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

# Every reference must resolve, except to these types, which are shown without a link.
nitpicky = True
nitpick_ignore_regex = [
    ("py:.*", "|".join(dir(builtins))),
    ("py:.*", r"(collections|concurrent|matplotlib|os|pathlib|typing)\..*"),
    ("py:class", r"torch\.utils\.hooks\.RemovableHandle"),
    ("py:class", r"lightning_cmi\..*\.Update"),  # `register_observer` describes it
]

html_theme = "furo"
html_title = project
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False
