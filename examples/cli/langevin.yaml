# Langevin dynamics at a fixed temperature.
seed_everything: 0
optimizer:
  class_path: lightning_cmi.LangevinDynamics
  init_args: {lr: 0.5, beta: 1e4}
trainer:
  max_epochs: 300  # an epoch is one full-batch step
  callbacks:
    - class_path: lightning_cmi.CMIBound
