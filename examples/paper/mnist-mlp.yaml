# Haghifam et al. (2020), Table 2.
seed_everything: 0
model:
  architecture: mnist-mlp
data:
  name: mnist
  num_examples: 20000
optimizer:
  class_path: lightning_cmi.LangevinDynamics
  init_args:
    lr: 0.06
    noise_std:
      class_path: lightning_cmi.schedules.VarianceDecay
      init_args: {start: 3.0e-6, end: 1.0e-8, rate: 0.5, every: 50}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args: {step_size: 50, gamma: 0.95}
cmi:
  num_pairs: 2048
  decision: erf  # as in the paper's figures
trainer:
  max_epochs: 900  # an epoch is one full-batch step
  accumulate_grad_batches: 10
  check_val_every_n_epoch: 50  # also how often a checkpoint is saved
  num_sanity_val_steps: 0
  devices: 1
  default_root_dir: runs/mnist-mlp
