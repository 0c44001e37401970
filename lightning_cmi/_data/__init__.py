"""Who is followed, who is in a batch, and how examples are fetched on the side.

This package knows torch's datasets and loaders, but not Lightning. Its modules, by job:

- Choosing members and twins: ``examples`` (a dataset in use), ``sample``, ``twins``,
  ``transforms``.
- Following the training loader: ``loaders``, ``tracking``, ``poisson``.
- Making batches on the side: ``collator``, ``batches``, ``kept``, ``row_order``.
- Datasets with a ``__getitems__``: ``whole_batches``, ``padding``, ``separate_rows``.
- Checking what the bounds assume of the data: ``augmentation``, ``held_out``, ``members``,
  ``hidden``.
- Looking into examples and datasets: ``contents``, ``appearance``, ``sketch``, ``origins``.
"""
