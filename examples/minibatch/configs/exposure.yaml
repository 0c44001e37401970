# A small training set, so that every example can be followed.
settings:
  features: edges
  hidden_units: 0
  num_examples: 2000
  batch_size: 500
  steps: 80
  optimizer: adam
  lr: 0.2
  gradient_noise: 0.004
