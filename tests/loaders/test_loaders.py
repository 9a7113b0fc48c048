"""`fit` with the real loaders of PyTorch, torchdata and Grain: `nox -s loaders`."""

from functools import partial

import grain
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import eqopt

# torchdata 0.11 calls a function that PyTorch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


class Crash(Exception):
    pass


class Examples:
    """The numbers from 0 to 19. It counts what is read."""

    def __init__(self):
        self.reads = 0

    def __repr__(self):
        return "Examples()"  # by which Grain knows a source

    def __len__(self):
        return 20

    def __getitem__(self, i):
        self.reads += 1
        return np.int32(i)


def loss(w, ids):
    return w * ids.sum().astype("float32"), ids


def seen(loader, path=None, crash=None, **options):
    """The examples of each of three epochs, in the order of training."""

    def callback(model, state, logs):
        if logs["step"] == crash:
            raise Crash

    options |= dict(checkpoint=path, callback=callback, log_every=1, progress=False)
    w, opt = jnp.zeros(()), eqopt.SGD(1.0)
    w, _, history = eqopt.fit(loss, w, opt, loader, epochs=3, has_aux=True, **options)
    epochs = history["aux"].reshape(3, 20)
    assert w == -3 * 190 and (np.sort(epochs) == np.arange(20)).all()
    return epochs.tolist()


def seeded(kind, source, seed=0):
    return kind(source, 4, shuffle=True, generator=torch.Generator().manual_seed(seed))


def test_a_plain_loader_resumes_if_it_has_a_seed_of_its_own(tmp_path):
    with pytest.raises(Crash):
        seen(seeded(DataLoader, Examples()), tmp_path / "run", 7)
    found = seen(seeded(DataLoader, Examples()), tmp_path / "run")
    assert found == seen(seeded(DataLoader, Examples()))


@pytest.mark.parametrize("has_seed", [False, True])
def test_one_that_draws_from_the_global_seed_resumes_between_epochs(tmp_path, has_seed):
    def train(path, crash=None):
        torch.manual_seed(0 if has_seed or crash else 1)
        held_out = DataLoader(Examples(), 4)  # its iterator draws a seed too
        options = dict(validate=lambda w: len(list(held_out))) if has_seed else {}
        return seen(DataLoader(Examples(), 4, shuffle=True), path, crash, **options)

    for step in 7, 10:
        with pytest.raises(Crash):
            train(tmp_path / str(step), step)
    with pytest.raises(ValueError, match="repeated or lost.*generator of its own"):
        train(tmp_path / "7")
    train(tmp_path / "10")


def from_grain(source, seed):
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.MapDataset.source(source).shuffle(0).to_iter_dataset(options).batch(4)


def grains_loader(source, seed):
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(20, shuffle=True, num_epochs=1, seed=0),
        operations=[grain.transforms.Batch(4)],
        read_options=grain.ReadOptions(num_threads=0, prefetch_buffer_size=0),
    )


def from_torchdata(source, seed):
    return seeded(StatefulDataLoader, source, seed)


@pytest.mark.parametrize("crash", [2, 7, 10])
@pytest.mark.parametrize("make", [from_torchdata, from_grain, grains_loader])
def test_a_loader_with_a_state_is_restored_and_not_read_again(tmp_path, make, crash):
    with pytest.raises(Crash):
        seen(make(Examples(), 0), tmp_path / "run", crash)
    found = seen(make(source := Examples(), 1), tmp_path / "run")
    assert source.reads == 4 * (15 - crash)
    assert found == seen(make(Examples(), 0))
    assert found == seen(make(source := Examples(), 2), tmp_path / "run")
    assert source.reads == 4  # by which a finished run knows its data


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [1, 2])
def test_a_loader_with_workers_resumes_with_any_number_of_them(tmp_path, workers):
    def loader(n):
        return seeded(partial(StatefulDataLoader, num_workers=n), Examples())

    with pytest.raises(Crash):
        seen(loader(1), tmp_path / "run", 7)
    assert seen(loader(workers), tmp_path / "run") == seen(loader(1))


def test_tensors_may_be_bfloat16_strided_or_need_a_gradient():
    x = torch.arange(6.0, requires_grad=True).reshape(2, 3).T

    def loss(w, batch):
        assert batch["narrow"].dtype == jnp.bfloat16
        return w * (batch["narrow"][1, 1].astype("float32") + batch["wide"][0, 1])

    batches = [{"narrow": x.bfloat16(), "wide": x}]
    assert (
        eqopt.fit(loss, jnp.zeros(()), eqopt.SGD(1.0), batches, progress=False)[0] == -7
    )
