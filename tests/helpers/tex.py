"""Compiles LaTeX tables, where TeX is installed."""

import shutil
import subprocess

import pytest


def compile_tables(folder, *tables):
    """Fail unless pdfLaTeX sets these tables with booktabs alone. Skip the test without TeX."""
    if not (shutil.which("pdflatex") and shutil.which("kpsewhich")):
        pytest.skip("TeX is not installed")
    if subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True, check=False).returncode:
        pytest.skip("TeX lacks the booktabs package")
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (folder / "paper.tex").write_text("\n\n".join([start, *tables, r"\end{document}"]), "utf-8")
    # Draft mode writes no PDF, and so needs no fonts beyond their metrics.
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
