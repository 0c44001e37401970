"""Supersample studies: bounds for any optimizer, from many training runs."""

from lightning_cmi.study._report import Report, read_report
from lightning_cmi.study._study import Study

__all__ = ["Report", "Study", "read_report"]
