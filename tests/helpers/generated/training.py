"""Turns a recipe into a model, a loss, data and a Trainer, written as users write them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from lightning_cmi import LangevinDynamics, PoissonSampler
from tests.helpers.generated.recipe import STEPS
from tests.helpers.setups import Module, Setup

HIDDEN_RATE = 0.55
_CLIP_NORM = 0.4


class Clock:
    """Tells the model and the collator which habits are on.

    The oracle also uses it to take a row out of a batch, while the others keep their random draws:
    ``kept`` then holds their rows in a real batch of ``real_size``.
    """

    def __init__(self, recipe):
        self.habits = recipe.habits
        self.step, self.kept, self.real_size = 0, None, None

    def is_on(self, habit):
        return self.step in self.habits.get(habit, ())

    def level(self, habit, like):
        """1 or 0, as a tensor."""
        return like.new_full((), float(self.is_on(habit)))

    def per_row(self, draw, size):
        """``draw(size)``, a random tensor with one row for each example."""
        return draw(size) if self.kept is None else draw(self.real_size)[self.kept]


def examples(recipe, count):
    """Triples of inputs (positions, 4), labels (positions,) or (), and a weight."""
    made = []
    for index in range(count):
        place = index if count == recipe.size else -1
        is_varied = recipe.task != "row" and recipe.has_varied_lengths[place]
        length = int(torch.randint(2, 8, ())) if is_varied else 4
        inputs = torch.randn(4) if recipe.task == "row" else torch.randn(length, 4)
        labels = torch.randint(3, (length,) if recipe.task == "tokens" else ())
        is_ignored = torch.rand(labels.shape) < recipe.ignored[place]
        weight = 1 + 2 * (torch.rand(()) < recipe.ignored[place]).float()
        made.append((inputs, labels.masked_fill(is_ignored, -100), weight))
    return made


class FetchesBatches(list):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def dataset(recipe, count):
    made = examples(recipe, count)
    if recipe.dataset == "dicts":
        return [dict(zip(("inputs", "labels", "weight"), example, strict=True)) for example in made]
    return FetchesBatches(made) if recipe.dataset == "fetches batches" else made


def collator(recipe, clock):
    """None for torch's default."""

    def collate(items):
        items = [tuple(item.values()) if isinstance(item, dict) else item for item in items]
        if recipe.collator == "sorts":
            items = sorted(items, key=lambda item: -len(item[0]))
        inputs, labels, weights = zip(*items, strict=True)
        if recipe.task == "row":
            inputs, labels = default_collate(inputs), default_collate(labels)
        else:
            inputs = pad_sequence(inputs, batch_first=True)
            extra = -inputs.shape[1] % 4 if recipe.collator == "pads to a multiple" else 0
            inputs = F.pad(inputs, (0, 0, 0, extra))
            if recipe.task == "tokens":
                labels = F.pad(pad_sequence(labels, True, -100), (0, extra), value=-100)
            else:
                labels = torch.stack(labels)
        if clock.is_on("noisy collator"):
            inputs = inputs * (1 + 0.3 * _row_noise(clock, inputs))
        if clock.is_on("mixing collator"):
            inputs = inputs + 0.3 * inputs.roll(1, 0) * (inputs != 0)
        return inputs, labels, torch.stack(weights)

    has_habit = recipe.habits.keys() & {"noisy collator", "mixing collator"}
    return (
        None if recipe.task == "row" and recipe.collator == "plain" and not has_habit else collate
    )


def _row_noise(clock, inputs):
    """One draw for all positions, so that it does not depend on the padding."""
    shape = (*[1] * (inputs.ndim - 2), 4)
    return clock.per_row(lambda size: torch.rand(size, *shape, device=inputs.device), len(inputs))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Linear(4, 5), nn.Linear(5, 5)
        self.head, self.second_head = nn.Linear(5, 3), nn.Linear(5, 3)


def features(recipe, clock, net, inputs):
    """(batch, 5), or (batch, positions, 5) for tokens."""
    is_real = (inputs != 0).any(-1, keepdim=True)
    if clock.is_on("input noise"):
        inputs = inputs * (1 + 0.3 * _row_noise(clock, inputs))
    hidden = net.embed(inputs).tanh()
    if clock.is_on("checkpointing") or clock.is_on("reentrant checkpointing"):
        is_reentrant = clock.is_on("reentrant checkpointing")
        hidden = checkpoint(net.body, hidden, use_reentrant=is_reentrant)
    else:
        hidden = net.body(hidden)
    hidden = hidden.detach() if clock.is_on("frozen body") else hidden
    if recipe.task == "sequence":
        hidden = _pooled(clock, hidden, is_real)
    if "centred by a tensor" in clock.habits:
        hidden = hidden - clock.level("centred by a tensor", hidden) * hidden.mean(0)
    if clock.is_on("batch statistics") and len(hidden) > 1 and hidden.ndim == 2:
        hidden = F.batch_norm(hidden, None, None, training=True, eps=0.1)
    if clock.is_on("dropout"):
        shape = (*[1] * (hidden.ndim - 2), 5)
        hidden = hidden * clock.per_row(
            lambda size: F.dropout(hidden.new_ones(size, *shape), 0.3), len(hidden)
        )
    return hidden.tanh()


def _pooled(clock, hidden, is_real):
    if clock.is_on("mean over padding"):
        return hidden.mean(1)
    if clock.is_on("maximum over padding"):
        return hidden.amax(1)
    if clock.is_on("last position"):
        return hidden[:, -1]
    shares = is_real + 0.3 * clock.level("leak by a tensor", hidden) * ~is_real
    return (hidden * shares).sum(1) / is_real.sum(1)


def average(name, logits, labels, weights):
    """The loss, from logits (batch, [positions,] 3), labels (batch, [positions]) and weights (batch,)."""
    flat_logits, flat_labels, is_counted = logits.reshape(-1, 3), labels.reshape(-1), labels >= 0
    if name in ("mean", "sum", "class weights", "smoothing", "mean times the size"):
        options = {
            "sum": {"reduction": "sum"},
            "class weights": {"weight": logits.new_tensor([1.0, 2, 5])},
            "smoothing": {"label_smoothing": 0.1},
        }
        loss = F.cross_entropy(flat_logits, flat_labels, **options.get(name, {}))
        return loss * len(labels) if name == "mean times the size" else loss
    if name == "selected logits":
        return F.cross_entropy(logits[is_counted], labels[is_counted])
    if name == "time first":
        return F.cross_entropy(
            logits.movedim(0, -2).reshape(-1, 3), labels.movedim(0, -1).reshape(-1)
        )
    if name == "sum over the count":
        return F.cross_entropy(
            flat_logits, flat_labels, reduction="sum"
        ) / is_counted.sum().clamp_min(1)

    if name == "hinge":
        each = F.multi_margin_loss(
            4 * flat_logits, flat_labels.clamp_min(0), margin=0.1, reduction="none"
        )
    else:
        each = F.cross_entropy(flat_logits, flat_labels.clamp_min(0), reduction="none")
    each = each.view(labels.shape)
    if name == "indexed":
        return each[is_counted].mean()
    if name == "masked, on the host":
        return (each * is_counted).sum() / max(is_counted.sum().item(), 1)
    if name.startswith("masked"):
        if name == "masked, time first":
            each, is_counted = each.movedim(0, -1), is_counted.movedim(0, -1)
        if name != "masked":
            each, is_counted = each.reshape(-1), is_counted.reshape(-1)
        return (each * is_counted).sum() / is_counted.sum().clamp_min(1)

    per_example = (each * is_counted).reshape(len(each), -1).sum(1)
    if name == "example weights":
        return (per_example * weights).sum() / weights.sum()
    if name == "normalised weights":
        return (per_example * (weights / weights.sum())).sum()
    if name == "fixed weights":
        return (per_example * weights).mean()
    return per_example.sum() / len(each) if name == "sum over the size" else per_example.mean()


def total_loss(recipe, clock, net, batch):
    inputs, labels, weights = batch.values() if isinstance(batch, dict) else batch
    if clock.is_on("skips a batch of one") and len(labels) == 1:
        return None
    if clock.is_on("ignored class"):
        labels = labels.masked_fill(labels == 2, -100)
    if clock.is_on("all ignored"):
        labels = torch.full_like(labels, -100)
    hidden = features(recipe, clock, net, inputs)
    logits, name = net.head(hidden), recipe.averages[clock.is_on("other average")]
    if clock.is_on("hardest examples"):
        scores = logits.reshape(len(logits), -1)[:, 0].detach()
        is_easy = (scores < scores.median()).view(-1, *[1] * (labels.ndim - 1))
        logits = torch.where(is_easy[..., None], logits.detach(), logits)
    loss = average(name, logits, labels, weights)
    if clock.is_on("second head"):
        loss = loss + 0.5 * average(name, net.second_head(hidden), labels, weights)
    if "root of the mean" in clock.habits:
        loss = (1 + loss.nan_to_num(0)) ** (0.5 if clock.is_on("root of the mean") else 1.0)
    if "loss weight" in clock.habits:
        loss = loss * (0.1 * clock.step if clock.is_on("loss weight") else 1.0)
    return loss + _extra_terms(clock, net, hidden.reshape(len(hidden), -1, 5)[:, 0])


def _extra_terms(clock, net, hidden):
    terms = []
    if clock.is_on("penalty"):
        terms.append(0.1 * sum(param.square().sum() for param in net.parameters()))
    if clock.is_on("contrastive"):
        terms.append((hidden @ hidden.T).logsumexp(1).mean())
    if clock.is_on("second divisor"):
        terms.append(hidden.square().mean())
    if "variance by a number" in clock.habits:
        terms.append(float(clock.is_on("variance by a number")) * hidden.mean(0).square().sum())
    if "variance by a tensor" in clock.habits:
        terms.append(clock.level("variance by a tensor", hidden) * hidden.mean(0).square().sum())
    return sum(terms)


def clip(clock, net, *, by_trainer):
    """What the module's hook does to the gradients, and with ``by_trainer`` what the Trainer then does."""
    if clock.is_on("hook clips"):
        nn.utils.clip_grad_norm_(net.parameters(), _CLIP_NORM)
    if by_trainer and clock.is_on("clips by value"):
        nn.utils.clip_grad_value_(net.parameters(), _CLIP_NORM / 4)
    elif by_trainer and clock.is_on("Trainer clips"):
        nn.utils.clip_grad_norm_(net.parameters(), _CLIP_NORM)


def make_setup(recipe):
    """The set-up, and the clock that its parts share."""
    clock = Clock(recipe)

    class Timed(Module):
        def on_train_start(self):
            clock.step = self.global_step
            by_value = clock.is_on("clips by value")
            limit = (
                _CLIP_NORM / 4 if by_value else _CLIP_NORM if clock.is_on("Trainer clips") else None
            )
            self.trainer.gradient_clip_val = limit
            self.trainer.gradient_clip_algorithm = "value" if by_value else "norm"

        def on_train_batch_end(self, *_):
            self.on_train_start()

    class Clipping(Timed):
        def on_before_optimizer_step(self, optimizer):
            clip(clock, self.net, by_trainer=False)

    def loader(data):
        if recipe.hide_batches:
            return {"batch_sampler": PoissonSampler(len(data), HIDDEN_RATE, seed=recipe.seed)}
        return {"batch_size": recipe.batch_size, "shuffle": recipe.shuffle}

    class Seeded(Setup):
        def build(self, seed=0):
            clock.step = 0
            return super().build(recipe.seed)

    setup = Seeded(
        net=Network,
        data=lambda count: dataset(recipe, count),
        loss=lambda net, batch: total_loss(recipe, clock, net, batch),
        optimizer=lambda net: LangevinDynamics(net.parameters(), lr=0.05, beta=400.0),
        collate=collator(recipe, clock),
        loader=loader,
        module=Clipping if "hook clips" in recipe.habits else Timed,
        edit=lambda net: clip(clock, net, by_trainer=True),
        size=recipe.size,
        trainer={
            "precision": recipe.precision,
            "accumulate_grad_batches": recipe.accumulation,
            "max_epochs": -1,
            "max_steps": STEPS,
            "log_every_n_steps": 5,
            "limit_val_batches": 0,
        },
        tolerance=1e-6 if recipe.precision == "64-true" else 2e-3,
    )
    return setup, clock
