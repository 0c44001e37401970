"""Random finite learners, and the plainest quantities of one, straight from their definitions."""

import numpy as np
from scipy.special import rel_entr


def random_problem(seed, examples, n, outputs):
    """Make one of four kinds of learner, by turns.

    Three use the order of the examples (soft, sharp, deterministic), and one fits the loss.
    """
    rng = np.random.default_rng(seed)
    distribution = rng.dirichlet(np.full(examples, 2.0))
    shape = (examples,) * n
    loss = rng.random((examples, outputs))
    if seed % 4 < 2:
        learner = rng.dirichlet(np.full(outputs, 0.05 if seed % 4 else 1.0), shape)
    elif seed % 4 == 2:
        learner = np.eye(outputs)[rng.integers(outputs, size=shape)]
    else:
        loss = 1 - np.eye(examples, outputs)
        learner = np.exp(-rng.uniform(0.1, 10) * loss[np.indices(shape)].sum(0))
        learner /= learner.sum(-1, keepdims=True)
    return distribution, learner, loss


def worst_loss(distribution, learner):
    """The loss with this learner's largest gap: 1 where training makes (example, output) rarer."""
    cells = np.eye(len(distribution) * learner.shape[-1]).reshape(
        -1, len(distribution), learner.shape[-1]
    )
    return sum(cell * (literal_gap(distribution, learner, cell) > 0) for cell in cells)


def literal_gap(distribution, learner, loss):
    """The expected risk less the training loss, summed over every training set."""
    return sum(
        distribution[list(sample)].prod()
        * learner[sample]
        @ (distribution @ loss - loss[list(sample)].mean(0))
        for sample in np.ndindex(learner.shape[:-1])
    )


def information(joint):
    """The mutual information between the last axis of a joint law and all the others."""
    joint = joint.reshape(-1, joint.shape[-1])
    return max(0.0, rel_entr(joint, np.outer(joint.sum(1), joint.sum(0))).sum())
