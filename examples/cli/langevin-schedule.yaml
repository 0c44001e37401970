# Langevin dynamics whose step size and noise fall in stairs, as in Haghifam et al. (2020).
seed_everything: 0
optimizer:
  class_path: lightning_cmi.LangevinDynamics
  init_args:
    lr: 0.5
    noise_std:
      class_path: lightning_cmi.schedules.VarianceDecay
      init_args: {start: 4e-4, end: 2e-5, rate: 0.5, every: 50}  # start and end are variances
lr_scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args: {step_size: 50, gamma: 0.9}
trainer:
  max_epochs: 300  # an epoch is one full-batch step
  callbacks:
    - class_path: lightning_cmi.CMIBound
