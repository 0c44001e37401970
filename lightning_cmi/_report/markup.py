"""Lays out a table of text as Markdown or LaTeX, and escapes the names that the user chose.

`text` builds the table of estimates with it, and `certificate_text` that of the certificates.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from lightning_cmi._report.words import VACUOUS_MARK

#: A table's lines, each a list of cells.
Lines = Sequence[Sequence[str]]

#: Markdown's special characters. An underscore inside a word is not special.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|\b_|_\b")
#: An unescaped character that could open an HTML tag or a link.
_TAG_OR_LINK = re.compile(r"(?<!\\)[<\[]")
#: For `re.sub`: a backslash, and then what was matched.
_WITH_BACKSLASH = r"\\\g<0>"
#: The Greek letters for which LaTeX has a command. The others look like Latin ones.
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"


def _greek_command(letter: str) -> str:
    r"""Such as "$\beta$" for "β"."""
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.capitalize() if letter.isupper() else name.lower()}$"


_LATEX_ESCAPES = str.maketrans(
    {
        **{character: rf"\{character}" for character in "&%$#_{}"},
        # At the start of a line, the `\\` before them would take these for its arguments.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "`": r"\textasciigrave{}",
        # pdfLaTeX stops at most symbols outside the Latin alphabets.
        **{letter: _greek_command(letter) for letter in _GREEK},
        "±": r"$\pm$",
        "†": r"$^\dagger$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "≈": r"$\approx$",
        "∞": r"$\infty$",
        "\N{MINUS SIGN}": "$-$",
    }
)


def markdown_table(lines: Lines) -> str:
    """Return a table that is also aligned as plain text. The first line is its header."""
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    header, *body = lines
    rule = ["-" * width for width in widths]
    padded = [map(str.ljust, line, widths) for line in [header, rule, *body]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def markdown_note(note: str) -> str:
    """Return a note as a paragraph. Its backticks are Markdown, but it may quote a user's name."""
    return _TAG_OR_LINK.sub(_WITH_BACKSLASH, one_line(note))


def latex_row(cells: Iterable[str]) -> str:
    """Return a line of a `tabular`, from escaped cells."""
    return " & ".join(cells) + r" \\"


def latex_numbers(cell: str) -> str:
    """Return a cell of numbers, or a dash if it is empty. A mark takes no room, so digits align."""
    if not cell:
        return "--"
    numbers = cell.removesuffix(VACUOUS_MARK).replace("-", "\N{MINUS SIGN}").replace("inf", "∞")
    mark = rf"\rlap{{{escape_latex(VACUOUS_MARK)}}}" if cell.endswith(VACUOUS_MARK) else ""
    return escape_latex(numbers) + mark


def latex_span(text: str, width: int, alignment: str = "l") -> str:
    """Return a cell of escaped text that spans `width` columns."""
    return rf"\multicolumn{{{width}}}{{{alignment}}}{{{text}}}"


def latex_foot(sentences: Iterable[str], width: int) -> list[str]:
    """Return lines of small print, for the foot of a table of `width` columns."""
    return [
        latex_row([latex_span(rf"\footnotesize {escape_latex(sentence)}", width)])
        for sentence in sentences
    ]


def latex_table(
    *,
    comments: Sequence[str],
    alignment: str,
    sections: Sequence[Sequence[str]],
    foot: Sequence[str],
) -> str:
    """Return a `tabular` for the booktabs package.

    Args:
        comments: Text for the author, which goes above the table as comments.
        alignment: The letter of each column, such as "lrr".
        sections: The lines of each section. A rule separates the sections.
        foot: The lines below the last rule.
    """
    lines = [
        *(f"% {one_line(comment)}" for comment in comments),
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        "\n\\midrule\n".join("\n".join(section) for section in sections),
        r"\bottomrule",
        *foot,
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def escape_markdown(name: str) -> str:
    """Return a name that Markdown shows as plain text."""
    return _MARKDOWN_SPECIAL.sub(_WITH_BACKSLASH, one_line(name))


def escape_latex(name: str) -> str:
    """Return a name that LaTeX shows as plain text."""
    escaped = one_line(name).translate(_LATEX_ESCAPES)
    return escaped.replace("--", "-{}-{}")  # LaTeX would join two hyphens into a dash.


def one_line(text: str) -> str:
    """Return a text with each run of white space as one blank."""
    return " ".join(text.split())
