"""What a training micro-batch asks of a GPU, counted on the fake device."""

import pytest
import torch
from helpers.common import thorough
from helpers.doubles import HEADS, random_head
from helpers.fake_cuda import CUDA, FakeCuda
from helpers.mtp import save_with_module
from helpers.tiny import sample

from drafthead.data.store import ReplyStore, Sample
from drafthead.formats.mtp_module import ShippedModule
from drafthead.heads.mtp import MtpSettings
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.runtime.distributed import Ranks
from drafthead.training import loss as loss_module
from drafthead.training.batches import BatchLoader
from drafthead.training.loss import Objective
from drafthead.training.settings import TrainSettings
from drafthead.training.strategies import DDPStrategy

LENGTHS = [(70, 40, 15), (30, 31, 32, 33), (120,), (100, 90), (50, 60, 70, 33)]  # of each micro-batch's samples


@pytest.fixture
def micro_batches(tmp_path):
    store = ReplyStore(tmp_path)
    for name, lengths in enumerate(LENGTHS):
        samples = [sample(length, 5, seed) for seed, length in enumerate(lengths)]
        store.write_shard(str(name), [Sample(tokens.tolist(), mask.tolist(), False) for tokens, mask in samples])
    return store, [store.samples([str(name)]) for name in range(len(LENGTHS))]


def trainer(head, folder, store, dtype, device, recompute=False):
    """A function that takes a micro-batch from the store to the head's gradients."""
    target, ranks = load_target(ModelInfo(str(folder)), dtype, device.type), Ranks(device)
    loader = BatchLoader(store, target, [*head.taps, target.last_layer], ranks, 0, 4096)
    strategy = DDPStrategy(Objective(head.to(device), target, recompute), TrainSettings(), ranks)
    return lambda samples: strategy.accumulate(*loader.load(samples), 1.0, True, torch.arange(0, 200, 2))


@pytest.mark.parametrize("kind", HEADS)
def test_a_micro_batch_in_bfloat16_never_waits_and_all_its_attention_is_flash(
    kind, target, model_folder, micro_batches, monkeypatch
):
    monkeypatch.setattr(loss_module, "rows_per_chunk", lambda *_, **__: 128)
    head, (store, (first, *others)) = random_head(target, kind), micro_batches
    with FakeCuda() as cuda:
        accumulate = trainer(head, model_folder(), store, "bfloat16", CUDA)
        accumulate(first)
        launches = []
        for samples in others:
            cuda.reset()
            accumulate(samples)
            assert not cuda.counts["host_waits"], cuda.sites
            # The target's attention has one shape, and the head's has one more, forward and backward.
            # The earlier layers of a deeper autoregressive head attend from all positions, which adds a shape.
            assert len(cuda.shapes) <= (5 if kind == "eagle3 deep" else 3)
            assert all("_flash_attention" in call.operator for call in cuda.shapes)
            launches.append(cuda.counts["eager_launches"])
    assert launches[0] <= launches[1] + 3  # four samples and one; only EAGLE's noise is drawn by sample


@pytest.mark.parametrize("name", ["mimo", thorough("qwen3_5_moe"), thorough("deepseek_v3")])
def test_a_models_own_module_trains_in_bfloat16_without_waiting(name, micro_batches, tmp_path):
    save_with_module(folder := tmp_path / "model", name, torch.bfloat16)
    model_info, (store, (first, second, *_)) = ModelInfo(str(folder)), micro_batches
    head = ShippedModule(model_info).load(model_info, MtpSettings("mtp"))
    with FakeCuda() as cuda:
        accumulate = trainer(head, folder, store, "bfloat16", CUDA, recompute=True)
        accumulate(first)
        cuda.reset()
        accumulate(second)
        assert all("model/hf.py" in site for site in cuda.sites), cuda.sites  # a target on that backend may wait
        assert all(each.grad.isfinite().all() for each in head.parameters() if each.requires_grad)


def test_masked_attention_never_waits_and_stays_off_cudnn_when_it_is_recomputed(target, model_folder, micro_batches):
    head, (store, (first, second, *_)) = random_head(target), micro_batches
    with FakeCuda() as cuda:
        accumulate = trainer(head, model_folder(), store, "float32", CUDA, recompute=True)
        accumulate(first)
        cuda.reset()
        accumulate(second)
    assert not cuda.counts["host_waits"], cuda.sites
    assert any(call.backward for call in cuda.shapes) and not any("cudnn" in call.backends for call in cuda.shapes)


@pytest.mark.parametrize(("kind", "recompute"), [("eagle3.1", False), ("mtp", True), ("dflash with markov", True)])
def test_a_gpu_in_bfloat16_gives_the_gradients_of_a_cpu(kind, recompute, target, model_folder, micro_batches):
    store, (samples, *_) = micro_batches

    def gradient(head, device):
        trainer(head, model_folder(), store, "bfloat16", device, recompute)(samples)
        return torch.cat([each.grad.flatten() for each in head.parameters() if each.requires_grad]).cpu()

    expected, head = gradient(random_head(target, kind), torch.device("cpu")), random_head(target, kind)
    with FakeCuda():
        found = gradient(head, CUDA)
    assert (found - expected).norm() < 0.05 * expected.norm()
