# The lowest bound/tv found for noisy Adam at a mean test error of at most 5%.
settings:
  features: edges
  hidden_units: 0
  num_examples: 60000
  batch_size: 500
  steps: 120
  optimizer: adam
  lr: 0.13
  gradient_noise: 0.05
  noise_decay: 0.38
