"""What is made of finished runs: pooled estimates, tables, figures, and the search for a noise.

`pool_runs` and `lightning-cmi table` go through these modules in this order:

1. `runs` loads what each callback stored, and `logs` loads the curves that the logger wrote.
2. `folders` finds the runs below a folder, and sorts them into experiments by their `settings`.
3. `pooling` gives one estimate of each key from the runs of an experiment.
4. `columns` gathers an experiment's estimates, its mean `curves` and its notes.
5. `text`, `figure` and `tradeoff` present the columns in the `words` of a paper, and `files` writes
   the result. `panels` has what the figures share.

A fit without a callback stores nothing. `traces` reads what its folder shows, and `plain` sorts
such fits into experiments of their own, which join the others at step 4.

Certificates are never pooled. `certificates` loads them, and `certificate_text` lists them run by
run. Both kinds of table are laid out by `markup`.

`find_noise` is independent of those. It is in `noise_search`, and `noise_goals` chooses its noises.
`certificate_search` has what a search for the lowest certificate adds to those two.
"""
