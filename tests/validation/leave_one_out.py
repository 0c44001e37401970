"""The leave-one-out bound against known answers, and against training again without each member.

python -m tests.validation.leave_one_out
"""

import argparse

import torch

from lightning_cmi.functional._intervals import standard_error
from lightning_cmi.metrics._leave_one_out import HiddenLeaveOneOut, LeaveOneOut
from tests.validation.simulation import Runs, Training, normal_inputs, random_labels, sign_labels

SIZE, STEPS = 16, 40
KEYS = ("risk/train", "risk/tv", "risk/bound")
#: Labels, batch rate and β, with the true error and KEYS as another implementation gave them in
#: 20,000 runs.
KNOWN = {
    (random_labels, 1, 2): (0.500, 0.445, 0.064, 0.500),
    (random_labels, 1, 30): (0.500, 0.305, 0.210, 0.500),
    (random_labels, 1, 300): (0.500, 0.108, 0.583, 0.513),
    (random_labels, 0.5, 30): (0.500, 0.305, 0.229, 0.502),
    (sign_labels, 1, 30): (0.453, 0.267, 0.203, 0.454),
    (sign_labels, 0.5, 30): (0.455, 0.268, 0.220, 0.454),
}


def follow(training, count):
    """Each key's values, of shape (runs, members).

    The keys are plain means, so one metric can follow all the runs.
    """
    runs, is_hidden = Runs(training, count), training.rate < 1
    metric = (HiddenLeaveOneOut if is_hidden else LeaveOneOut)(count * SIZE)
    for _ in range(STEPS):
        terms, _ = runs.step(members=SIZE)
        names = ["hidden_llr_increment"] if is_hidden else ["squared_shift", "noise_product"]
        metric.update(*(terms[name].flatten() for name in names))
    metric.set_loss(runs.errors(*runs.train).flatten())
    return {key.name: key.values(metric._sums()).view(count, SIZE) for key in metric.keys}


def retrain(training, count, member):
    """Runs that never see one example."""
    runs = Runs(training, count)
    for _ in range(STEPS):
        runs.step(without=member)
    return runs


def known_answers(labels, rate, beta, count):
    """For each run, the test error with one example fewer, and KEYS."""
    training = Training(normal_inputs(labels), (40, 1), beta, rate=rate)
    found, absent = follow(training, count), retrain(training, count, member=0)
    return [absent.errors(*absent.others).mean(1), *(found[key].mean(1) for key in KEYS)]


def against_retraining(rate, beta, count):
    """Three tensors of shape (runs, members), all from one data set.

    They are each member's training loss, its estimate, and its loss when it is left out.
    """
    data = normal_inputs(sign_labels)(1)
    training = Training(
        lambda n: [(x.expand(n, -1, -1), y.expand(n, -1)) for x, y in data],
        (40, 1),
        beta,
        rate=rate,
    )
    found, absent = (
        follow(training, count),
        (retrain(training, count, member) for member in range(SIZE)),
    )
    left_out = torch.stack(
        [runs.errors(*runs.train)[:, member] for member, runs in enumerate(absent)], 1
    )
    return found["risk/train"], found["risk/bound"], left_out


def with_error(values):
    """The mean of the values and its standard error, as text."""
    return f"{values.mean():.3f} ± {standard_error(values):.3f}"


def main(arguments=None):
    """Print both comparisons."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    count = parser.parse_args(arguments).runs
    torch.manual_seed(0)
    print("labels, rate, beta", "true error", *KEYS, sep=" | ")
    for (labels, rate, beta), expected in KNOWN.items():
        cells = [
            f"{with_error(x)} ({y:.3f})"
            for x, y in zip(known_answers(labels, rate, beta, count), expected, strict=True)
        ]
        print(f"{labels.__name__}, {rate}, {beta}", *cells, sep=" | ", flush=True)
    print(
        "\nrate, beta",
        "risk/train",
        "risk/bound",
        "retrained",
        "members' range",
        "lowest z of bound",
        sep=" | ",
    )
    for rate, beta in [(1, 30), (0.5, 30), (1, 1000)]:
        train, bound, left_out = against_retraining(rate, beta, count)
        truth = left_out.mean(0)
        z = (bound.mean(0) - truth) / ((bound.var(0) + left_out.var(0)) / count).sqrt()
        cells = [with_error(x.mean(1)) for x in (train, bound, left_out)]
        print(
            f"{rate}, {beta}",
            *cells,
            f"{truth.min():.2f} to {truth.max():.2f}",
            f"{z.min():.1f}",
            sep=" | ",
        )


if __name__ == "__main__":
    main()
