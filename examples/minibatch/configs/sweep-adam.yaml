# A 196-64-10 network on pooled pixels, trained for five epochs with noisy Adam.
settings:
  features: pooled
  hidden_units: 64
  num_examples: 60000
  batch_size: 500
  steps: 600
  optimizer: adam
  lr: 0.03
  gradient_noise: 0.01
num_pairs: 512
num_runs: 2
