# A 196-64-10 network on pooled pixels, trained for five epochs with Langevin dynamics.
settings:
  features: pooled
  hidden_units: 64
  num_examples: 60000
  batch_size: 500
  steps: 600
  optimizer: langevin
  lr: 2.0
  gradient_noise: 0.01
num_pairs: 512
num_runs: 2
