import pytest
import torch
from helpers.tiny import ARCHITECTURES, FUSED, STOCK, WINDOW, random_tokens, save_model, stock_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from drafthead.model import device
from drafthead.model.attention import DenseAttention, additive_mask, grouped_attention
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.packed import PackedBatch
from drafthead.model.tree import DraftTree, ForwardBatch, Node
from drafthead.runtime.errors import InputError

CPU = torch.device("cpu")
BACKENDS = [*((name, "fused") for name in FUSED), *((name, "transformers") for name in ARCHITECTURES)]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.mark.parametrize(("name", "backend"), BACKENDS)
def test_a_tree_pass_equals_a_plain_pass_per_path_before_and_after_a_commit(name, backend, target_of, model_folder):
    check_tree_passes(target_of(name, backend), stock_model(model_folder(name)))


@pytest.mark.parametrize("name", FUSED)
def test_so_does_the_fused_pass_as_a_gpu_runs_it(name, model_folder, no_kernels):
    target = load_target(ModelInfo(str(model_folder(name))), "float32", "cpu")
    check_tree_passes(target, stock_model(model_folder(name)))


@torch.no_grad()
def check_tree_passes(target, model):
    cache, layers = target.new_cache(), range(target.last_layer + 1)
    texts = [random_tokens(3 * WINDOW), random_tokens(3, seed=1)]
    target.extend(ForwardBatch.of_spans([0, 1], texts, CPU), cache, ())
    cache.commit([0, 1], list(map(len, texts)))
    parents, paths = [0, 0, 0, 1, 1, 2, 5], [[0, 1, 3], [0, 1, 4], [0, 2, 5, 6]]  # by hand
    for seed in (2, 3):
        tokens = random_tokens(len(parents), seed)
        tree = DraftTree([list(map(Node, tokens, parents))] * 2)
        found = target.extend(tree.forward_batch([0, 1], CPU), cache, layers)
        for row, text in enumerate(texts):
            for path in paths:
                plain = model(torch.tensor([text + [tokens[node] for node in path]]), output_hidden_states=True)
                logits = target.logits(found[target.last_layer][row, path])
                assert_close(logits, plain.logits[0, len(text) :], **CLOSE)
                for layer in layers:
                    assert_close(found[layer][row, path], plain.hidden_states[layer][0, len(text) :], **CLOSE)
        cache.move_paths(cache.table([0, 1], len(parents)), torch.tensor([[*paths[1], 0], paths[2]]))
        cache.commit([0, 1], list(map(len, paths[1:])))
        texts = [text + [tokens[node] for node in path] for text, path in zip(texts, paths[1:], strict=True)]


@pytest.mark.parametrize(("name", "backend"), BACKENDS)
def test_packed_samples_do_not_see_each_other_and_teach_the_true_logits(name, backend, target_of, model_folder):
    target, model = target_of(name, backend), stock_model(model_folder(name))
    samples = [torch.tensor(random_tokens(length, length)) for length in (5, 3 * WINDOW, 9)]
    packed = PackedBatch.of([(tokens, tokens > 0) for tokens in samples], 64, CPU)
    features, some = target.features(packed, [1, target.last_layer]), torch.tensor([3, 50, 200])
    for tokens, (start, end) in zip(samples, packed.spans, strict=True):
        plain = model(tokens[None], output_hidden_states=True)
        assert_close(features[1][start:end], plain.hidden_states[1][0], **CLOSE)
        taught = target.output.restricted_to(some)(features[target.last_layer][start:end])
        assert_close(taught, plain.logits[0][:, some], **CLOSE)


@pytest.mark.parametrize("batch", [2, 40])
def test_grouped_attention_in_bfloat16_is_close_to_attention_in_float64(batch):
    torch.manual_seed(0)
    q, keys, values = (torch.randn(batch, *shape, 16).bfloat16() for shape in ((1, 6), (2, 30), (2, 30)))
    visible = torch.rand(batch, 1, 1, 30) < 0.7
    exact = (x.double() for x in (q.transpose(1, 2), keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, visible, enable_gqa=True)
    found = grouped_attention(q, keys, values, additive_mask(visible, q.dtype).repeat(1, 1, 3, 1))
    assert_close(found.double(), expected.transpose(1, 2).flatten(2), atol=0.03, rtol=0)


def test_auto_fuses_only_what_the_fused_backend_computes(target_of, tmp_path):
    assert {target_of(name).backend for name in FUSED} == {"fused"}
    assert {target_of(name).backend for name in STOCK.keys() - {"moe"}} == {"transformers"}
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    for reason, change in {"gelu": {"hidden_act": "gelu"}, "dynamic": {"rope_parameters": dynamic}}.items():
        model_info = ModelInfo(str(save_model(tmp_path / reason, **change)))
        assert load_target(model_info, device="cpu").backend == "transformers"
        with pytest.raises(InputError, match=reason):
            load_target(model_info, backend="fused")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_ignores_the_tree_mask_falls_back_to_chains(dtype, model_folder, monkeypatch):
    monkeypatch.setattr(DenseAttention, "mask", lambda self, window=None, chunk=None: None)
    with pytest.warns(UserWarning, match="so it decodes with chains"):
        assert load_target(ModelInfo(str(model_folder("gemma2"))), dtype, "cpu").chains_only


@pytest.mark.parametrize(("name", "context"), [("llama", 20), ("granite", 20), ("mistral", 256), ("gemma2", 256)])
def test_a_window_that_the_architecture_lacks_ends_the_context(name, context, tmp_path):
    assert ModelInfo(str(save_model(tmp_path, name, sliding_window=20))).context == context


def test_missing_weights_are_refused_and_pickles_never_read(tmp_path):
    weights = save_model(tmp_path) / "model.safetensors"
    tensors = load_file(weights)
    save_file({name: t for name, t in tensors.items() if name != "model.norm.weight"}, weights, {"format": "pt"})
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        load_target(ModelInfo(str(tmp_path)))
    weights.unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled"):
        load_target(ModelInfo(str(tmp_path)))


@pytest.mark.parametrize(
    ("where", "fast", "stored", "expected"),
    [
        ("cpu", True, torch.bfloat16, torch.float32),
        ("cuda", True, torch.bfloat16, torch.bfloat16),
        ("cpu", False, torch.bfloat16, torch.float32),
        ("cpu", True, torch.float16, torch.float32),
        ("cuda", True, torch.float32, torch.float32),
        ("cuda", False, torch.bfloat16, torch.float16),
        ("mps", True, torch.float16, torch.float16),
    ],
)
def test_auto_picks_the_type_that_the_device_does_well(where, fast, stored, expected, monkeypatch):
    monkeypatch.setattr(device, "has_fast_bfloat16", lambda _: fast)
    assert device.pick_dtype("auto", torch.device(where), stored) == expected


@pytest.mark.parametrize(("cuda", "mps", "expected"), [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_auto_prefers_cuda_then_mps(cuda, mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert device.pick_device("auto").type == expected


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_whose_driver_is_too_old_is_refused_and_the_cpu_is_the_way_out(name, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update your GPU")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(InputError, match=r"too old \(found version 11040\)\. It needs .*Update the driver.*device=cpu"):
        device.pick_device(name)
    assert device.pick_device("cpu") == CPU
