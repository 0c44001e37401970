# The lowest bound/tv found for noisy Adam at a mean test error of at most 10%.
settings:
  features: edges
  hidden_units: 0
  num_examples: 60000
  batch_size: 500
  steps: 120
  optimizer: adam
  lr: 0.12
  gradient_noise: 0.107
  noise_decay: 0.6
