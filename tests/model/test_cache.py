from itertools import count

import pytest
import torch
from helpers.trees import ancestors, trees
from hypothesis import given
from hypothesis import strategies as st

from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.tree import DraftTree, ForwardBatch

CPU = torch.device("cpu")


@given(st.data())
def test_each_slot_holds_its_committed_paths_whatever_the_others_do(data):
    """Every key is a serial number, so lists of numbers are the reference."""
    cache, expected, serial = KVCache(CacheLayout(2, 1, 1, torch.float32, CPU)), {}, count(1)
    for _ in range(data.draw(st.integers(1, 12))):
        slots = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=4, unique=True))
        batch = [data.draw(trees(max_nodes=30)) for _ in slots]
        view = cache.view(DraftTree(batch).forward_batch(slots, CPU))
        written = torch.tensor([[float(next(serial)) for _ in row] for row in view.positions])
        view.write(1, written[..., None, None], -written[..., None, None])
        keys, values = view.dense.read(1, (1, 1), (1, 1))
        paths = []
        for row, (slot, nodes) in enumerate(zip(slots, batch, strict=True)):
            node = data.draw(st.integers(0, len(nodes) - 1))
            paths.append(ancestors(nodes, node))
            expected[slot] = expected.get(slot, []) + written[row, paths[-1]].tolist()
            seen = view.dense.mask()[row, 0, node] == 0
            assert keys[row, 0, seen, 0].tolist() == expected[slot] == (-values[row, 0, seen, 0]).tolist()
            assert keys[row, 0, view.dense.mask(window=3)[row, 0, node] == 0, 0].tolist() == expected[slot][-3:]
            assert view.positions[row, node] == len(expected[slot]) - 1
        padded = [path + [0] * (max(map(len, paths)) - len(path)) for path in paths]
        cache.move_paths(cache.table(slots, written.shape[1]), torch.tensor(padded))
        cache.commit(slots, list(map(len, paths)))
        if (released := data.draw(st.integers(0, 9))) in expected:
            cache.release(released), cache.allocator.release(released)
            del expected[released]
    assert cache.lengths == {slot: len(rows) for slot, rows in expected.items()}


def test_a_cache_that_cannot_fit_is_refused_before_it_is_touched():
    cache = KVCache(CacheLayout(1000, 1000, 100_000, torch.float32, CPU))
    with pytest.raises(MemoryError, match="KV cache"):
        cache.view(ForwardBatch.of_spans([0], [[1]], CPU))
