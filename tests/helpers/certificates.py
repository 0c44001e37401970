"""Made-up runs of ``RiskCertificate``, for the tests of what reads and reports them."""

import torch

from lightning_cmi._base.history import History
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import CERTIFICATE
from lightning_cmi.metrics._collection import RunMetrics, certificate_metrics


def made_up(n=60_000, information=0.01, loss=0.03, beta=1e4, warnings=(), **settings):
    """The metrics and the run of a training with this result. A ``loss`` of None is unknown."""
    settings = {"num_folds": 5, "confidence": 0.95, "choices": 1, "unused_indices": []} | settings
    run = Run(0, settings, [f"{n}:0"], updates=1, warnings=list(warnings), training={"beta": beta})
    metrics = RunMetrics()
    metrics.restart(certificate_metrics(run))
    num_folds = settings["num_folds"]
    llr = torch.full((num_folds,), n * information / num_folds, dtype=torch.float64)
    metrics.update(squared_shift=torch.zeros(num_folds), noise_product=-llr)
    if loss is not None:
        metrics["certificate/risk"].set_loss(loss)
    return metrics, run


def made_up_state(**result):
    """What the callback would store of such a training."""
    metrics, run = made_up(**result)
    stored_run = run.as_stored(baselines=True, diverged=metrics.diverged)
    return CERTIFICATE.write(run=stored_run, **metrics.stored(), history=History().as_stored())
