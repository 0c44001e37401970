"""Turns formulas into MathML while the site is built, so reading it needs no script or network."""

import re

from docutils import nodes
from latex2mathml.converter import convert

#: What to write in place of some of the converter's output, so that it is spaced as TeX would.
TYPOGRAPHY = {
    "<mi>;</mi>": "<mo>;</mo>",
    "<mo>&#x0002F;</mo>": '<mo lspace="0" rspace="0">/</mo>',
    "<mi>&#x0007E;</mi>": "<mo>&#x0223C;</mo>",  # \sim
    '<mo movablelimits="true">det</mo>': "<mi>det</mi>",
    "<mo>min</mo>": "<mi>min</mi>",
    "<mo>max</mo>": "<mi>max</mi>",
    ' fence="true"': ' fence="true" lspace="0" rspace="0"',
}
#: A math font's prime is already small and raised. As a superscript it would be hard to see.
PRIMED_LETTER = re.compile(r"<msup>(<mi>[^<]*</mi><mi>&#x02032;</mi>)</msup>")


def to_mathml(formula, display):
    """Convert LaTeX to a `math` element, whose `display` is "inline" or "block"."""
    mathml = convert(formula, display=display)
    for written, better in TYPOGRAPHY.items():
        mathml = mathml.replace(written, better)
    return PRIMED_LETTER.sub(r"<mrow>\1</mrow>", mathml)


def visit_inline(translator, node):
    """Write a formula within a line."""
    translator.body.append(to_mathml(node.astext(), "inline"))
    raise nodes.SkipNode


def visit_block(translator, node):
    """Write formulas on lines of their own. An empty line separates two of them."""
    for formula in node.astext().strip().split("\n\n"):
        translator.body.append(f'<div class="formula">{to_mathml(formula, "block")}</div>')
    raise nodes.SkipNode


def setup(app):
    """Register the renderer that `conf.py` names."""
    app.add_html_math_renderer("mathml", (visit_inline, None), (visit_block, None))
    return {"parallel_read_safe": True}
