"""What the tests share: set-ups, oracles and toys. No test module imports another."""
