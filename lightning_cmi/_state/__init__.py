"""Saving and restoring what a side pass could change.

A side pass runs the user's training step, dataset or collate function on other examples, and must
leave no trace in the training. ``_lightning`` and ``_data`` use these files to undo it:

- ``snapshot`` restores the state of Python objects, which ``search`` finds and copies. ``places``
  covers values that lie in no ``__dict__``, and ``iterators`` those that cannot be rewound.
- ``randomness`` restores the random streams. ``first_use`` finds generators that are made late.
- ``modes`` restores torch's global modes.
"""
