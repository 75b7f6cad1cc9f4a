"""Packing samples into batches, and loading their features."""

from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from drafthead.data.packing import load_batch, pack
from drafthead.data.store import ReplyStore, SampleRef


def test_kept_features_equal_those_computed_in_training(finished_run, target):
    store, layers = ReplyStore(finished_run / "replies"), [1, 2, 3, 4]
    samples = store.samples(store.manifest()["shards"])[5:11]
    assert all(store.read_features(sample, layers) for sample in samples)
    packed, kept = load_batch(store, samples, target, layers)
    assert not store.read_features(samples[0], [0, *layers])
    _, computed = load_batch(store, samples, target, [0, *layers])
    read = packed.positions.roll(-1) > 0  # a sample's last token is never fed to the target
    for layer in layers:
        assert_close(kept[layer][read], computed[layer][read], atol=2e-4, rtol=1e-4)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=300), st.integers(0, 9))
def test_packing_places_every_sample_once(lengths, seed):
    samples = [SampleRef(str(number), 0, length) for number, length in enumerate(lengths)]
    batches = pack(samples, 100, seed)
    assert sorted(sample for batch in batches for sample in batch) == sorted(samples)
    assert all(sum(sample.length for sample in batch) <= 100 for batch in batches)
