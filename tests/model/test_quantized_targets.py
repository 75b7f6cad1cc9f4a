"""A quantized checkpoint is a target like any other. In all but MXFP4's, the output layer is quantized too."""

import json

import pytest
import torch
from helpers import quantized
from helpers.common import by_default
from helpers.tiny import random_tokens, reference_reply, save_model
from safetensors.torch import load_file
from torch import nn

import drafthead
from drafthead.formats.weights import target_output_weight
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target, pick_backend
from drafthead.model.packed import PackedBatch
from drafthead.model.readout import dense_weights
from drafthead.pipeline.job import TargetSize
from drafthead.runtime.errors import InputError

METHODS = ["fp8", "mxfp4", "compressed_tensors", "torchao", "bitsandbytes_4", "bitsandbytes_8"]
pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own


@pytest.mark.parametrize("method", by_default(METHODS, "fp8", "mxfp4"))
def test_it_teaches_a_head_and_decodes_with_transformers_tokens(method, run, tmp_path):
    reference = getattr(quantized, method)(folder := tmp_path / "model")
    assert method == "mxfp4" or any(
        name.startswith("lm_head") and each.itemsize == 1
        for name, each in load_file(folder / "model.safetensors").items()
    )
    model_info, text = ModelInfo(str(folder)), torch.tensor(prompt := random_tokens(20))
    target = load_target(model_info, "float32", "cpu")
    last = target.features(PackedBatch.of([(text, text > 0)], 20, target.device), [4])[4]
    # bitsandbytes rounds the input of a layer too.
    logits, tolerance = reference(text[None]).logits[0], 0.1 if "bitsandbytes" in method else 1e-3
    torch.testing.assert_close(target.output(last), logits, atol=tolerance, rtol=0)
    torch.testing.assert_close(target_output_weight(model_info).float(), target.output.weight, atol=4e-3, rtol=0)

    outcome = run(f"target={folder}", "train.max_steps=1", "stages=[replies,train]", "data.token_budget=50")
    assert outcome.status == 0, outcome
    decoder = drafthead.load(folder, [tmp_path / "run" / "head", "suffix"], device="cpu", nodes=6)
    # Where a layer rounds its input, the last bit of a pass can change a token. Only the first is then certain.
    count = 1 if method == "bitsandbytes_8" else 12
    for _ in range(2):  # the second time, the drafts are accepted
        tokens = decoder.generate(prompt, max_new_tokens=12).token_ids
        assert tokens[:count] == reference_reply(reference, prompt, count)


def test_a_layer_that_rounds_its_input_by_a_fixed_scale_still_gives_its_weights():
    class Rounding(nn.Linear):
        def forward(self, x):
            return super().forward((x / 0.15).round() * 0.15)  # 1 becomes 1.05

    torch.manual_seed(0)
    layer = Rounding(300, 40).requires_grad_(False)
    weight, bias = dense_weights(layer, 10 * torch.randn(3, 300))
    assert torch.allclose(weight, layer.weight, rtol=2e-3, atol=1e-6) and torch.equal(bias, layer.bias)


def test_kernels_from_the_hub_run_only_if_the_user_allows_them(tmp_path, monkeypatch):
    def checkpoint(method):
        config = json.loads((save_model(tmp_path / method) / "config.json").read_text())
        config["quantization_config"] = {"quant_method": method}
        (tmp_path / method / "config.json").write_text(json.dumps(config))
        return ModelInfo(str(tmp_path / method))

    fp8, eetq = checkpoint("fp8"), checkpoint("eetq")
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    assert pick_backend(fp8, "auto").backend == "fused"
    assert TargetSize.of(fp8).bits is None and TargetSize.of(fp8, is_served=True).bits == 8.25
    with pytest.raises(InputError, match="USE_HUB_KERNELS=1"):
        pick_backend(eetq, "auto")
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    assert {pick_backend(each, "auto").backend for each in (fp8, eetq)} == {"transformers"}
