# AdamW on a noisy gradient.
seed_everything: 0
optimizer:
  class_path: lightning_cmi.NoisyOptimizer
  init_args:
    optimizer: torch.optim.AdamW
    gradient_noise: 2e-2
    lr: 1e-2  # this and what follows go to AdamW
    weight_decay: 0.1
trainer:
  max_epochs: 300  # an epoch is one full-batch step
  callbacks:
    - class_path: lightning_cmi.CMIBound
