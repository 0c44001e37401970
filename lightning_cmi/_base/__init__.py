"""What every other part may use: errors, argument checks, seeds, tensors, ranks and stored formats."""
