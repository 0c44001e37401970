# Plain gradient descent, for comparison. Without noise there is no bound, so there is no callback.
seed_everything: 0
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.5}
trainer:
  max_epochs: 300  # an epoch is one full-batch step
