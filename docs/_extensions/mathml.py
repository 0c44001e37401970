"""Turns formulas into MathML while the site is built, so reading it needs no script or network."""

from docutils import nodes
from latex2mathml.converter import convert


def visit_inline(translator, node):
    """Write a formula within a line."""
    translator.body.append(convert(node.astext()))
    raise nodes.SkipNode


def visit_block(translator, node):
    """Write formulas on lines of their own. An empty line separates two of them."""
    for formula in node.astext().strip().split("\n\n"):
        translator.body.append(f'<div class="formula">{convert(formula, display="block")}</div>')
    raise nodes.SkipNode


def setup(app):
    """Register the renderer that `conf.py` names."""
    app.add_html_math_renderer("mathml", (visit_inline, None), (visit_block, None))
    return {"parallel_read_safe": True}
