"""Fine-tuning recipes: exact against the literal oracles, and on the layer-wise engine."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("peft")

from lightning_cmi import CMIBound
from lightning_cmi._per_example.checkpointing import SHOWS_HOLDERS
from tests.helpers import checks, fold_checks, leave_one_out
from tests.helpers.fine_tuning import (
    bert,
    checkpointed,
    classifier,
    gpt2,
    language_model,
    t5,
    with_float32_head,
    with_lora,
    with_prompt,
)
from tests.helpers.recording import footprint, record

pytestmark = pytest.mark.exactness

#: For a language model, whose loss `transformers` takes in float32 whatever the precision.
FLOAT32_LOSS = 1e-5
#: The oracle's own passes round otherwise than the real ones, to the 8 bits of bfloat16.
BFLOAT16 = 0.05
#: In mixed precision the layer-wise engine may be off by this share of ‖δ‖² (docs/engines.md).
DRIFT = 0.02

BERT_LORA = classifier(lambda: with_lora(bert(), dropout=0.1))
T5 = language_model(t5, "32-true", tolerance=1e-3)
RECIPES = {
    "bert, lora": BERT_LORA,
    "gpt-2, lora": language_model(lambda: with_lora(gpt2()), tolerance=FLOAT32_LOSS),
    "bert in bfloat16, lora": classifier(
        lambda: with_float32_head(with_lora(bert().bfloat16())),
        "bf16-mixed",
        tolerance=BFLOAT16,
        can_evaluate=False,  # the oracle evaluates without autocast
    ),
    "gpt-2 in bfloat16, lora": language_model(
        lambda: with_lora(gpt2().bfloat16()), "32-true", tolerance=BFLOAT16
    ),
    "bert, prompt": classifier(lambda: with_prompt(bert())),
    "t5": T5,
}


def check_all_callbacks(setup, for_oracle):
    """Assert that the three callbacks only watch, stay layer-wise, and are exact."""
    recording, unwatched = record(setup)
    pairs = CMIBound(num_pairs=2, seed=1)
    members = leave_one_out.watcher(setup, num_members=2)
    folds = fold_checks.watcher(setup)
    spy = checks.EngineName()
    watched = footprint(checks.fit_watched(setup, [pairs, members, folds, spy], fits=1))

    checks.assert_engine(setup, spy.engines)
    for part in ("state", "streams"):
        torch.testing.assert_close(watched[part], unwatched[part], rtol=0, atol=0)
    assert checks.compare(for_oracle, pairs, recording) > 0
    drift = DRIFT if setup.tolerance == BFLOAT16 else None
    leave_one_out.compare(for_oracle, members, recording, drift)
    fold_checks.compare(for_oracle, folds, recording)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name):
    check_all_callbacks(RECIPES[name], for_oracle=RECIPES[name])


def test_replay_has_no_drift_in_bfloat16():
    """So what the layer-wise engine is off by there is the rounding of its own passes."""
    setup = RECIPES["bert in bfloat16, lora"]
    members = leave_one_out.watcher(setup, num_members=2, engine="replay")
    checks.fit_watched(setup, [members], fits=1)
    recording, _ = record(setup)
    leave_one_out.compare(setup, members, recording, drift=1e-4)


@pytest.mark.parametrize("name", ["bert, lora", "t5"])
def test_checkpointing_gives_what_the_oracles_get_without_it(name):
    setup = checkpointed(RECIPES[name])
    if name == "t5" and not SHOWS_HOLDERS:  # the position bias is looked up inside a region
        setup = replace(setup, engine="per_example")
    check_all_callbacks(setup, for_oracle=RECIPES[name])


def test_reentrant_checkpointing_is_refused_in_the_words_of_transformers():
    remedy = re.escape('gradient_checkpointing_kwargs={"use_reentrant": False}')
    setup = checkpointed(classifier(bert), use_reentrant=True)
    checks.assert_refused(remedy, setup, val=setup.make_loader(setup.data(8)))


def test_a_head_in_bfloat16_is_refused_with_a_remedy_that_keeps_the_base_so():
    setup = classifier(lambda: with_lora(bert().bfloat16()), "32-true")
    checks.assert_refused("classifier.*cast the trained parameters alone.*bf16-mixed", setup)
