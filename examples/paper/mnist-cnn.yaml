# Haghifam et al. (2020), Table 3.
seed_everything: 0
model:
  architecture: mnist-cnn
data:
  name: mnist
  num_examples: 20000
optimizer:
  class_path: lightning_cmi.LangevinDynamics
  init_args:
    lr: 0.05
    noise_std:
      class_path: lightning_cmi.schedules.VarianceDecay
      init_args: {start: 1.0e-5, end: 1.0e-8, rate: 0.5, every: 40}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args: {step_size: 40, gamma: 0.9}
cmi:
  num_pairs: 1024
  decision: erf  # as in the paper's figures
trainer:
  max_epochs: 700  # an epoch is one full-batch step
  accumulate_grad_batches: 20
  check_val_every_n_epoch: 50  # also how often a checkpoint is saved
  num_sanity_val_steps: 0
  devices: 1
  default_root_dir: runs/mnist-cnn
