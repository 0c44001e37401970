"""One walk over an example's leaves serves its hash and the guesses about its appearance."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from lightning_cmi._data.appearance import example_length, has_text, signs_of_being_ignored
from lightning_cmi._data.collator import Collator
from lightning_cmi._data.contents import digest, shapes


@dataclass(slots=True)
class Tokens:
    ids: list
    text: str


def test_the_hash_is_that_of_the_leaves_bytes_in_order():
    example = {"x": torch.ones(2), "rest": [Tokens([1, 2], "ab"), (3, 0.5), None]}
    arrays = [np.ones(2, np.float32), np.array([1, 2]), np.array(b"ab"), np.array([3.0, 0.5])]
    joined = b"|".join(array.tobytes() for array in arrays)
    assert digest(example) == hashlib.sha256(joined).digest()
    assert shapes(example) == [(2,), (2,), (2,), (2,)]


def test_length_and_text_are_found_in_any_container():
    example = {"image": torch.ones(2, 3), "caption": Tokens([1, 2], "abc"), "labels": (3, 4)}
    assert example_length(example) == 6 + 2 + 3
    assert has_text(example)
    assert not has_text((torch.ones(2), 1))


@pytest.mark.parametrize(
    ("example", "signs"),
    [
        ((torch.zeros(2, 2), torch.tensor(0)), 0),  # a black image of class 0
        ((torch.ones(2), torch.tensor([-100, -100])), 1),
        ({"labels": [-100, 3], "mask": np.zeros(2, bool)}, 1),
        ((torch.ones(2), (-100, 0.0)), 2),  # a label and a weight
    ],
)
def test_signs_of_being_ignored(example, signs):
    assert signs_of_being_ignored(example) == signs


def test_a_list_subclass_is_copied_whatever_its_constructor():
    class Tokens(list):
        def __init__(self, first, second, language):
            super().__init__([first, second])
            self.language = language

    collator = Collator(lambda examples: examples)
    flat, nested = Tokens(1, 2, "en"), Tokens(torch.ones(2), [3], "de")
    flat_copy, nested_copy = collator.protect([flat, nested])
    assert (type(flat_copy), flat_copy, flat_copy.language) == (Tokens, [1, 2], "en")
    assert (type(nested_copy), nested_copy.language) == (Tokens, "de")
    flat_copy.clear()
    nested_copy[0].zero_()
    nested_copy[1].clear()
    assert (flat, nested[0].tolist(), nested[1]) == ([1, 2], [1, 1], [3])
