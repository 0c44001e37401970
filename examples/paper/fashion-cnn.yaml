# Haghifam et al. (2020), Table 4.
seed_everything: 0
model:
  architecture: fashion-cnn
data:
  name: fashion-mnist
  num_examples: 20000
optimizer:
  class_path: lightning_cmi.LangevinDynamics
  init_args:
    lr: 0.07
    noise_std:
      class_path: lightning_cmi.schedules.VarianceDecay
      init_args: {start: 7.0e-6, end: 5.0e-8, rate: 0.3, every: 50}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args: {step_size: 50, gamma: 0.95}
cmi:
  num_pairs: 1024
  decision: erf  # as in the paper's figures
trainer:
  max_epochs: 1300  # an epoch is one full-batch step
  accumulate_grad_batches: 20
  check_val_every_n_epoch: 50  # also how often a checkpoint is saved
  num_sanity_val_steps: 0
  devices: 1
  default_root_dir: runs/fashion-cnn
