# pytorch_lightning==2.6.6
seed_everything: 4
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: 64-true
  logger: false
  callbacks:
  - class_path: lightning_cmi.CMIBound
    init_args:
      twins: null
      num_pairs: 4
      decision: erf
      engine: auto
      seed: null
      hide_batches: false
      metrics: null
  - class_path: lightning_cmi.GradientDispersion
    init_args:
      twins: null
      num_twins: 6
      domain_kl: 0.1
      subgaussian: 0.5
      num_probes: 64
      seed: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  kind: langevin
data:
  poisson: false
optimizer:
  class_path: lightning_cmi.LangevinDynamics
  init_args:
    lr: 0.1
    beta:
      class_path: lightning_cmi.schedules.StepDecay
      init_args:
        start: 100.0
        factor: 2.0
        every: 2
    noise_std: null
    weight_decay: 0.0
    seed: null
lr_scheduler: null
ckpt_path: null
weights_only: null
