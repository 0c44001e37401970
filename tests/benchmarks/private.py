"""A workload as Opacus trains it: with Poisson batches, clipped examples and noise."""

import torch


class WithOpacus:
    """A workload that both timed processes train with Opacus, on the same batches.

    It has the settings of the workload that it wraps.
    """

    def __init__(self, workload):
        vars(self).update(vars(workload))
        self._build = workload.build
        self.callbacks = workload.callbacks
        self.fit = workload.fit

    def build(self):
        """The module and the training loader, both made private, and the held-out set."""
        from opacus import PrivacyEngine  # the other workloads' processes should not load it

        module, loader, held_out = self._build()
        module.net, optimizer, loader = PrivacyEngine().make_private(
            module=module.net,
            optimizer=torch.optim.SGD(module.parameters(), lr=0.1),
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
        module.configure_optimizers = lambda: optimizer
        return module, loader, held_out
