import pytest
import torch
from torch.utils.data import Subset

from lightning_cmi import with_transforms


class Numbers(torch.utils.data.Dataset):
    def __init__(self, start, transform):
        self.start, self.transform = start, transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return (self.transform or int)(self.start + index)


def test_either_set_gets_the_others_transforms_and_neither_changes():
    train, held_out = Subset(Numbers(0, lambda x: -x), [3, 1]), Numbers(10, None)
    twins, evaluated = with_transforms(held_out, like=train), with_transforms(train, like=held_out)
    found = [[data[k] for k in range(len(data))] for data in (twins, evaluated, train, held_out)]
    assert found == [[-10, -11, -12, -13], [3, 1], [-3, -1], [10, 11, 12, 13]]


def test_sets_of_different_classes_are_refused():
    with pytest.raises(TypeError, match="list and Numbers"):
        with_transforms([1, 2], like=Numbers(0, None))
