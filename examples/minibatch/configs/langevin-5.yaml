# The lowest bound/tv found for Langevin dynamics at a mean test error of at most 5%.
settings:
  features: edges
  hidden_units: 0
  num_examples: 60000
  batch_size: 500
  steps: 120
  optimizer: langevin
  lr: 3.2
  gradient_noise: 0.054
  noise_decay: 0.35
