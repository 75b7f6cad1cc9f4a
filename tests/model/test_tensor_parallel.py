"""A target that real CPU ranks share, against the whole stock model."""

import gc
import sys
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from helpers.ranks import Job
from helpers.tiny import FUSED, random_tokens, save_model, stock_model
from test_backends import CLOSE, CPU, check_tree_passes
from torch.testing import assert_close

from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.packed import PackedBatch
from drafthead.runtime.distributed import init_distributed


def check_sharded_targets(folders, tp_size, _rank):
    with init_distributed(CPU, tp_size):
        for folder in folders:
            model, target = stock_model(folder), load_target(ModelInfo(str(folder)), "float32", "cpu", tp_size=tp_size)
            assert target.backend == "fused" and not target.can_capture
            check_tree_passes(target, model)
            tokens, last = torch.tensor(random_tokens(20)), target.last_layer
            with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                hidden = target.features(PackedBatch.of([(tokens, tokens > 0)], 20, CPU), [last])[last]
            assert_close(target.output(hidden), model(tokens[None]).logits[0], **CLOSE)
            assert all_reduce.call_count == 2 * last
    sys.exit(0)


def test_two_ranks_give_the_whole_models_logits_and_features_in_every_family(model_folder, tmp_path):
    Job.start([], 2, tmp_path, partial(check_sharded_targets, list(map(model_folder, FUSED)), 2)).finish()


def test_so_do_three_ranks_that_do_not_divide_the_mlp_evenly(tmp_path):
    folder = save_model(tmp_path / "model", "llama3", hidden_size=48, num_attention_heads=6, num_key_value_heads=3)
    Job.start([], 3, tmp_path, partial(check_sharded_targets, [folder], 3)).finish()


def tensor_bytes():
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (getattr(each, "_local_tensor", each).untyped_storage() for each in tensors)
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.device == CPU}.values())


def check_memory_of_a_rank(folder, _rank):
    """Without our kernels and oneDNN the weights stay plain tensors, as they do on a GPU."""
    torch.backends.mkldnn.enabled = False
    gc.disable()  # what only the collector frees would be there at the peak
    with init_distributed(CPU, 2), patch("drafthead.kernels.library._opened", lambda: None):
        before = tensor_bytes()
        target = load_target(ModelInfo(str(folder)), "float32", "cpu", tp_size=2)
        share = (tensor_bytes() - before) / (folder / "model.safetensors").stat().st_size
        assert 0.5 < share < 0.6, share
        assert target.new_cache().token_bytes == 4 * 2 * 1 * 8 * 4  # layers, K and V, one of two heads, its size, bytes
    sys.exit(0)


def test_a_rank_holds_one_copy_of_its_share_of_the_weights_and_of_the_cache(tmp_path):
    folder = save_model(tmp_path / "model", intermediate_size=2048)
    Job.start([], 2, tmp_path, partial(check_memory_of_a_rank, folder)).finish()
