"""LightningCLI on scikit-learn's digits. The YAML files beside this one choose the optimizer."""
