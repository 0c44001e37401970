# Hidden against known batches, on a plain 784-64-10 network.
settings:
  features: pixels
  hidden_units: 64
  num_examples: 20000
  batch_size: 128
  steps: 1560
  divisor: expected
  optimizer: langevin
  lr: 0.1
  gradient_noise: 0.0316227766  # β = 2 / (lr · s²) = 20,000
num_pairs: 256
num_runs: 5
