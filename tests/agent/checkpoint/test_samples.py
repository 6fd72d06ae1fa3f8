from types import SimpleNamespace

import numpy
import pytest
import torch

from safelaunch.agent.checkpoint import samples


class Own:
    def __init__(self, held, folder="/data"):
        self.held, self.folder = held, folder

    def __getitem__(self, index):
        raise AssertionError("no sample is to be fetched")


def of_datasets(order):
    import datasets

    return datasets.Dataset.from_dict({"text": [f"text {n}" for n in range(50)]}).select(order)


def of_pandas(order):
    import pandas

    return Own(pandas.DataFrame({"label": range(50)}).iloc[order])


KINDS = [
    lambda order: torch.utils.data.Subset(Own(None), order),
    lambda order: torch.utils.data.TensorDataset(torch.tensor(order)),
    lambda order: [{"input_ids": [n, 1], "label": 0} for n in order],
    lambda order: Own({"input_ids": [[n, 1] for n in order]}),
    lambda order: Own({f"label {n}": number for number, n in enumerate(order)}),
    lambda order: Own(numpy.array(order)),
    lambda order: Own([(f"/data/{n}.png", 0) for n in order]),
    *(pytest.param(each, marks=pytest.mark.slow) for each in (of_datasets, of_pandas)),
]


def digest(dataset):
    return samples.of_loaders([SimpleNamespace(dataset=dataset)])


@pytest.mark.parametrize("make", KINDS)
def test_another_split_has_another_digest(make):
    first, other = (numpy.random.default_rng(seed).permutation(50)[:40].tolist() for seed in (0, 1))
    assert digest(make(first)) == digest(make(list(first))) != digest(make(other))


def test_the_same_files_in_another_folder_are_the_same_samples():
    assert len({digest(Own([f"{folder}/1.png"], folder)) for folder in ("/scratch/17", "/scratch/18")}) == 1


def test_a_split_in_a_sampler_counts():
    samplers = map(torch.utils.data.SubsetRandomSampler, ([0, 1], [0, 1], [1, 2]))
    first, same, other = (samples.of_loaders([torch.utils.data.DataLoader([0] * 3, sampler=each)]) for each in samplers)
    assert first == same != other
