"""Inner products of per-example gradients. This part knows nothing of pairs, bounds or Lightning."""
