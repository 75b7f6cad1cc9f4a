"""The fake CUDA device catches what it claims to, and every head family trains and decodes on it in bfloat16."""

import json
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers.fake_cuda import FakeCuda
from helpers.tiny import save_decisive_model, stock_model
from torch.nn.attention import SDPBackend, sdpa_kernel

import drafthead
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target


@pytest.fixture
def cuda():
    with FakeCuda() as fake:
        yield fake


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def x(request, cuda):
    """The dispatcher shows a mode other operators in inference mode."""
    with request.param():
        values = torch.arange(4.0, device="cuda")
        cuda.reset()
        yield values


def test_what_cuda_refuses_is_refused(x):
    assert x.is_cuda and (x[1:] * torch.tensor(2.0)).device == torch.device("cuda", 0) and x.cpu().is_cpu
    for mixed in (lambda: x + torch.ones(4), lambda: torch.ones(4)[x.long()], lambda: torch.tensor(1.0).add_(x[0])):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        x.uniform_(generator=torch.Generator())
    with pytest.raises(torch.OutOfMemoryError):
        x.new_empty(torch.cuda.mem_get_info()[0] + 1, dtype=torch.uint8)


WAITS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "bool": lambda x: bool(x.any()),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "host indices": lambda x: x[[0, 2]],
    "host scalar put": lambda x: x.__setitem__(x.long(), 1.0),
    "repeats": lambda x: x.repeat_interleave(x.long()),
    "new tensor": lambda x: torch.tensor([1], device=x.device),
    "pageable upload": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "synchronize": lambda x: torch.accelerator.synchronize(x.device),
}


def test_each_host_wait_counts_once_and_fails_a_capture(x, cuda):
    for name, wait in WAITS.items():
        cuda.reset()
        wait(x)
        assert cuda.counts["host_waits"] == 1 and next(iter(cuda.sites)).startswith(__file__), name
        with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            wait(x)


def test_views_are_no_launches_and_a_pinned_copy_is_one_that_lands_at_the_next_wait(x, cuda):
    x.view(2, 2).T[:1].reshape(-1).to("cuda")
    assert not cuda.counts
    pinned = torch.ones(4, pin_memory=True)
    pinned.copy_(x + pinned.to("cuda", non_blocking=True), non_blocking=True)
    assert cuda.counts == {"eager_launches": 3} and pinned.tolist() == [1, 1, 1, 1]
    torch.cuda.synchronize()
    assert pinned.tolist() == [1, 2, 3, 4]


def test_a_capture_runs_nothing_and_a_replay_reads_the_device_but_not_the_host(x, cuda):
    graph, scale, total = torch.cuda.CUDAGraph(), torch.tensor(2.0), torch.zeros(4, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    with torch.cuda.graph(graph):
        start.record()
        y = x * scale
        total.add_(y)
        end.record()
    assert y.isnan().all() and not total.any()
    x += 1
    scale += 1
    cuda.reset()
    graph.replay()
    graph.replay()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    assert (y.tolist(), total.tolist()) == ([2, 4, 6, 8], [4, 8, 12, 16]) and start.elapsed_time(end) > 0
    assert cuda.counts == {"replays": 2, "graph_launches": 4, "host_waits": 2}


def test_a_graph_keeps_neither_its_inputs_alive_nor_its_results_safe_from_its_pool(x):
    first, second, pool, table = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), x + 1
    with torch.cuda.graph(first, pool):
        x.add(1).sum()
    with torch.cuda.graph(second, pool):
        y = table * 2
    second.replay()
    assert y.tolist() == [2, 4, 6, 8]
    first.replay()
    assert y.isnan().all()
    del table
    with pytest.raises(RuntimeError, match="freed"):
        second.replay()


def test_attention_is_noted_with_the_backends_of_its_forward_and_of_its_backward_pass(cuda):
    q = torch.ones(1, 2, 3, 8, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = F.scaled_dot_product_attention(q, q, q)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and q.grad.is_cuda
    assert {(call.backward, "cudnn" in call.backends) for call in cuda.shapes} == {(False, False), (True, True)}
    assert {call.shapes for call in cuda.shapes} == {((1, 2, 3, 8),) * 3}


def test_the_stand_in_for_flash_attention_equals_masked_attention_and_its_gradients(cuda):
    torch.manual_seed(0)
    q, k, v = (torch.randn(*size, 8, device="cuda").bfloat16().requires_grad_() for size in ((5, 4), (9, 2), (9, 2)))
    offsets = torch.tensor([[0, 2, 5], [0, 6, 9]], dtype=torch.int32, device="cuda")
    out = torch.ops.aten._flash_attention_forward(q, k, v, *offsets, 3, 6, 0.0, True, False)[0]
    mask = torch.block_diag(torch.ones(2, 6).tril(4), torch.ones(3, 3).tril()).bool().cuda()
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, enable_gqa=True)
    found, expected = ((y, *torch.autograd.grad(y.square().sum(), (q, k, v))) for y in (out, expected.transpose(0, 1)))
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.02)


def test_loading_onto_a_gpu_asks_for_no_kernels_from_the_hub(cuda, model_folder):
    with patch("transformers.PreTrainedModel.set_use_kernels") as set_use_kernels:
        assert load_target(ModelInfo(str(model_folder()))).device.type == "cuda"
    assert not any(call.args[0] for call in set_use_kernels.call_args_list)


@pytest.fixture(scope="module")
def bfloat16_model(tmp_path_factory):
    folder = save_decisive_model(tmp_path_factory.mktemp("bfloat16") / "model")
    stock_model(folder).bfloat16().save_pretrained(folder)
    return folder


# Some families also take a path that the others leave out.
QUICK = ["train.learning_rate=0.05", "stages=replies,train"]
FAMILIES = {
    "eagle3": ["train.learning_rate=0.02", "eval.temperature=0.7", "eval.batch_size=2", "eval.max_new_tokens=6"],
    "eagle": [*QUICK, "train.activation_checkpointing=true"],
    "mtp": QUICK,
    "medusa": [*QUICK, "train.optimizer=adamw"],
    "dflash": QUICK,
    "draft_model": ["head.init={}", "train.max_steps=2", "stages=replies,train"],
}


@pytest.mark.filterwarnings("ignore:A step of the draft model")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_and_decodes_in_bfloat16(family, bfloat16_model, cuda, run, jsonl, tmp_path):
    prompt = "What is the sum?"
    settings = [f"target={bfloat16_model}", "device=auto", f"data.sources={jsonl([{'turns': [prompt]}])}"]
    settings += ["data.temperatures=[0]", "head.draft_vocab_size=320", "train.epochs=20", "train.warmup_steps=1"]
    outcome = run(*settings, *(each.format(bfloat16_model) for each in FAMILIES[family]), recipe=family)
    assert outcome.status == 0, outcome
    assert json.loads((tmp_path / "run" / "run.json").read_text())["stages"]["train"]["dtype"] == "bfloat16"
    decoder = drafthead.load(bfloat16_model, tmp_path / "run" / "head", nodes=8)
    cuda.reset()
    assert decoder.generate(prompt, max_new_tokens=24).acceptance_length > 1.5
    assert decoder.generate(prompt, max_new_tokens=8, temperature=0.7, top_p=0.9).token_ids
    assert cuda.counts["replays"]
