"""Memory that is linear in a sample's length, and flat in the size of the data set."""

import random
import tracemalloc
import weakref
from itertools import chain

import pytest
import torch
from helpers.dense import dense_loss
from helpers.doubles import random_head
from helpers.tiny import sample, save_model, stock_model
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drafthead.data import packing
from drafthead.data.store import ReplyStore, Sample, SampleRef
from drafthead.model import flash, hf
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.packed import PackedBatch
from drafthead.runtime import hashing
from drafthead.runtime.distributed import Ranks
from drafthead.training.batches import BatchSampler
from drafthead.training.cost import HeadCost
from drafthead.training.loss import Objective
from drafthead.training.settings import TrainSettings
from drafthead.training.strategies import DDPStrategy

LENGTH, VOCABULARY = 1536, 1600
CPU = torch.device("cpu")


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and not each.is_mkldnn]


class Tensors(TorchDispatchMode):
    """Sees every tensor that any operator makes, in the backward pass too."""

    def __init__(self):
        super().__init__()
        self.largest, self.peak, self._live = 0, 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {each.untyped_storage().data_ptr() for each in tensors_in(args)}
        for made in tensors_in(result):
            if made.untyped_storage().data_ptr() not in given:
                self.largest = max(self.largest, made.numel())
                self._live[made.untyped_storage()] = made.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.fixture(scope="module")
def long_target(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("long"), "qwen2", max_position_embeddings=4096, vocab_size=VOCABULARY)
    return load_target(ModelInfo(str(folder)), "float32", "cpu")


def loss_and_gradients(head, loss_of):
    with Tensors() as seen:
        loss = loss_of()
        gradients = torch.autograd.grad(loss, [each for each in head.parameters() if each.requires_grad])
    return (loss, *gradients), seen


@pytest.mark.parametrize(("kind", "recompute"), [("eagle3", False), ("mtp", True)])
def test_no_tensor_is_length_squared_or_length_by_vocabulary_and_gradients_are_the_dense_ones(
    kind, recompute, long_target
):
    target, (tokens, supervised) = long_target, sample(LENGTH, 200)
    head, packed = random_head(target, kind, VOCABULARY), PackedBatch.of([(tokens, supervised)], LENGTH, CPU)
    layers = [*head.taps, target.last_layer]
    features = target.features(packed, layers)
    expected, dense = loss_and_gradients(head, lambda: dense_loss(head, target, tokens, supervised, features))
    objective = Objective(head, target, recompute)
    found, ours = loss_and_gradients(head, lambda: objective(packed, target.features(packed, layers)))
    assert ours.largest < LENGTH * LENGTH < LENGTH * VOCABULARY <= dense.largest
    assert ours.peak < dense.peak / 4
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() <= 1e-4 * theirs.norm()


def test_a_parallel_head_keeps_to_the_same_bound_and_recomputing_changes_no_gradient(long_target):
    head, packed = (
        random_head(long_target, "dflash", VOCABULARY).train(),
        PackedBatch.of([sample(LENGTH, 900)], LENGTH, CPU),
    )
    features = long_target.features(packed, [*head.taps, long_target.last_layer])
    (kept, plain), (recomputed, lean) = (
        loss_and_gradients(head, lambda again=again: Objective(head, long_target, again)(packed, features))
        for again in (False, True)
    )
    assert_close(recomputed, kept)
    assert plain.largest < LENGTH * LENGTH and lean.peak < plain.peak


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt2", "qwen3_5"])
def test_a_targets_features_in_pieces_equal_those_of_one_pass(name, target_of, model_folder, monkeypatch):
    for backend in (flash, hf):
        monkeypatch.setattr(backend, "ATTENTION_CHUNK", 12)
    samples = [sample(41, 3), sample(9, 3, seed=1), sample(25, 3, seed=2)]
    found, model = target_of(name).features(PackedBatch.of(samples, 75, CPU), [2, 4]), stock_model(model_folder(name))
    for layer, states in found.items():
        expected = [model(tokens[None], output_hidden_states=True).hidden_states[layer][0] for tokens, _ in samples]
        assert_close(states, torch.cat(expected), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "optimizer"), [("eagle3", "muon"), ("medusa", "adamw"), ("dflash", "muon")])
def test_the_plans_memory_formula_is_near_what_a_step_takes(kind, optimizer, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    target = load_target(ModelInfo(str(save_model(tmp_path, **sizes))), "float32", "cpu")
    settings, packed = TrainSettings(optimizer=optimizer), PackedBatch.of([sample(256, 4)] * 2, 512, CPU)
    with Tensors() as seen:
        head = random_head(target, kind, 320)
        strategy = DDPStrategy(Objective(head, target), settings, Ranks(CPU))
        for _ in range(2):
            strategy.accumulate(packed, target.features(packed, [*head.taps, 2]), 1.0, last=True)
            strategy.step(1e-3)
    assert 0.85 < sum(HeadCost(head, settings, torch.float32).memory(512, 1, 0)) / seen.peak < 1.4


def test_going_through_ten_times_the_data_takes_no_more_memory_and_misses_no_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_SHARDS_AT_ONCE", 4)
    monkeypatch.setattr(hashing, "is_settled", lambda _: False)  # or a slow machine would cache each shard's checksum

    def peak(shards):
        store, names = ReplyStore(tmp_path / str(shards)), [f"{number:05d}" for number in range(shards)]
        for name in names:
            store.write_shard(name, [Sample([5] * 9, [True] * 9, False)] * 400)
        store.finish(names, [], {})
        tracemalloc.start()
        sampler = BatchSampler(store, TrainSettings(epochs=1), seed=0)
        assert sum(1 for _ in sampler.batches())
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sorted(chain.from_iterable(sampler.batches())) == store.samples(names)
        return used

    assert peak(80) < 1.3 * peak(8)


@given(st.lists(st.integers(2, 100), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 300))
def test_a_step_splits_into_whole_micro_batches_within_the_limit(lengths, ranks, limit):
    step = [SampleRef(str(number), 0, length) for number, length in enumerate(lengths)]
    micro_batches = packing.split_step(step, ranks, limit)
    parts = list(chain.from_iterable(micro_batches))
    assert {len(each) for each in micro_batches} == {ranks} and all(parts)
    assert sorted(sample for part in parts for sample in part if sample.length > 1) == sorted(step)
    assert all(len(part) == 1 or sum(sample.length for sample in part) <= 1.04 * limit for part in parts)


def test_full_steps_take_one_micro_batch_on_each_of_eight_ranks_and_no_rank_waits_long():
    chance = random.Random(0)
    lengths = [min(int(chance.lognormvariate(6.7, 0.7)) + 2, 4096) for _ in range(6000)]
    steps = packing.pack([SampleRef(str(number), 0, length) for number, length in enumerate(lengths)], 65536, seed=0)
    full = [step for step in steps if sum(sample.length for sample in step) > 65000]
    assert len(full) > 80
    for step in full:
        (parts,) = packing.split_step(step, 8, 8192)
        assert max(sum(sample.length for sample in part) for part in parts) <= 8192 + 64
