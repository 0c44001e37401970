"""Supersample studies: bounds for any optimizer, without noise, from many training runs.

``Study`` trains the runs, and returns a ``Report``. ``read_report`` reads one from a folder again.

A *supersample* is n pairs of examples. A run trains on one example of each pair, as its *mask* of n
fair coins chooses, and records the losses of all 2n. A study has k1 supersamples, with k2 runs on
each. The bounds come from how much the losses tell of the masks.

Inside this package:

1. `_study` plans the runs and hands them to an executor, by default one of `_executors`.
2. `_worker` trains one run. `_design` gives its random draws, `_build` its objects, `_evaluate`
   its losses, and `_live` the state of its `CMIBound`, if it has one.
3. `_store` keeps each finished run in a folder, with the `_settings` that all runs must share.
4. `_report` reads the folder and gets its rows from `_estimates`. `_figure` and `_tensorboard`
   draw them, and `_latex` lays them out, under the names in `_words`.
"""

from lightning_cmi.study._report import Report, read_report
from lightning_cmi.study._study import Study

__all__ = ["Report", "Study", "read_report"]
