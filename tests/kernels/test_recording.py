"""A replay gives what the work itself would, on new inputs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from drafthead.kernels.library import kernels_support
from drafthead.kernels.rows import rms_norm
from drafthead.model.graphs import Graphs
from drafthead.model.linear import Weights, frozen_linear

pytestmark = pytest.mark.skipif(not kernels_support(torch.zeros(1)), reason="no kernels on this machine")


@pytest.fixture(autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    with torch.inference_mode():
        yield
    torch.set_num_threads(threads)


def check_replays(work, graphs=None, key=None):
    graphs, random = graphs or Graphs(torch.device("cpu")), np.random.default_rng(0)
    for _ in range(6):
        arrays = {"x": random.standard_normal((2, 5, 96), np.float32), "index": random.integers(0, 5, (2, 3))}
        carried = torch.randn(2, 5, 96)
        expected = work({name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, carried=carried)
        found = graphs.run(work, key, [arrays], 5, 1, carried=carried)
        assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    return graphs


def test_copies_and_sums_stay_in_one_region():
    table, linear = torch.randn(5, 96), frozen_linear(Weights(torch.randn(96, 192)))

    def work(fields, carried):
        x, index = fields["x"], fields["index"]
        y = linear(torch.cat([x, carried], dim=-1)) + x
        picked = y.gather(1, index[..., None].expand(-1, -1, 96)) + F.embedding(index, table)
        stacked = torch.stack([picked.transpose(0, 1).contiguous(), y.index_select(1, index[0]).transpose(0, 1)], 2)
        placed = torch.zeros(2, 5, 96).index_copy_(1, index[1, :1], picked[:, :1])
        return {
            "y": stacked,
            "placed": placed,
            "each": y[0, :2].gather(1, index),
            "mask": torch.cat([torch.eye(2, dtype=int), index], 1),
        }

    graphs = check_replays(work)
    ((recording, *_),) = graphs._recorded.values()
    assert graphs.counts == {"eager": 1, "captured": 1, "replayed": 4} and not recording.operators


def test_other_operators_run_again_in_their_order():
    gain, store = torch.randn(96), torch.zeros(2, 5, 96)

    def work(fields, carried):
        x = rms_norm(fields["x"], gain, 0.1)
        store[:, 1:] = x[:, 1:] * 2
        total = torch.zeros(2, 5, 96)
        total += rms_norm(rms_norm(store, gain, 0.1).mul_(carried), gain, 0.1)
        values, order = (total + 1).sort(2)
        return {"values": rms_norm(rms_norm(values, gain, 0.1), gain, 0.1), "order": order, "x": x}

    assert check_replays(work).counts["replayed"] == 4


@pytest.mark.parametrize("read", [int, torch.Tensor.item, torch.Tensor.tolist, lambda x: int(x.numpy()), lambda x: x])
def test_work_that_reads_a_value_is_never_replayed(read):
    gain = torch.randn(96)

    def work(fields, carried):
        return {"y": rms_norm(rms_norm(fields["x"], gain, 0.1)[:, read(fields["index"][0, 0])], gain, 0.1)}

    assert not check_replays(work).counts["replayed"]


def test_a_long_pass_uses_the_same_memory_again_but_keeps_what_is_still_needed():
    linear = frozen_linear(Weights(torch.randn(96, 96) / 10))

    def work(fields, carried):
        x = first = linear(fields["x"])
        for _ in range(50):
            x = linear(linear(x)[:, :], residual=x)
        return {"first": first[:, 1:], "last": x}

    graphs = check_replays(work, check_replays(work), key="another")
    assert graphs.counts["captured"] == 2 and len(graphs._cpu_pool._blocks) <= 4
