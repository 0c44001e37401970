# The lowest bound/tv found for Langevin dynamics at a mean test error of at most 10%.
settings:
  features: edges
  hidden_units: 0
  num_examples: 60000
  batch_size: 500
  steps: 120
  optimizer: langevin
  lr: 1.3
  gradient_noise: 0.119
  noise_decay: 0.5
