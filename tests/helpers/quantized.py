"""Quantized checkpoints of tiny models. FP8 and MXFP4 are written by hand, and the others by their own libraries."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers.tiny import make_tokenizer, save_model, stock_model

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BLOCK = 16


def _rewrite(folder, quantize, settings):
    """`quantize` gives a tensor's stored form and the values that this stands for. Returns a model of those."""
    stored, plain = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        parts, plain[name] = quantize(name, tensor) or ({name: tensor}, tensor)
        stored |= {key: each.contiguous() for key, each in parts.items()}
    save_file({name: each.contiguous() for name, each in plain.items()}, folder / "model.safetensors", {"format": "pt"})
    reference = stock_model(folder)
    (folder / "model.safetensors").unlink()  # the reference maps it
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return reference


def fp8(folder):
    def quantize(name, tensor):
        if tensor.dim() == 2 and "embed" not in name:
            blocks = tensor.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
            scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            parts = {name: codes.view(tensor.shape), f"{name}_scale_inv": scales[:, 0, :, 0]}
            return parts, (codes.float() * scales).view(tensor.shape)
        return None

    settings = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK], "modules_to_not_convert": []}
    return _rewrite(save_model(folder, "qwen3"), quantize, settings)


def mxfp4(folder):
    def quantize(name, tensor):
        if tensor.dim() == 3:  # the experts, [E, in, out], are stored by output in blocks of 32 inputs
            codes = torch.randint(16, (len(tensor), tensor.shape[2], tensor.shape[1] // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(122, 125, codes.shape[:-1], dtype=torch.uint8)
            values = _E2M1[codes.long()] * (exponents[..., None].float() - 127).exp2()
            parts = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
            return parts, values.flatten(2).mT
        return None

    return _rewrite(save_model(folder, "gpt_oss"), quantize, {"quant_method": "mxfp4"})


def compressed_tensors(folder):
    pytest.importorskip("compressed_tensors")

    def quantize(name, tensor):
        if tensor.dim() == 2 and "embed" not in name:
            scales = tensor.abs().amax(1, keepdim=True) / 127
            codes = (tensor / scales).round().to(torch.int8)
            return {name: codes, f"{name}_scale": scales}, codes * scales
        return None

    weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
    group = {"targets": ["Linear"], "weights": weights, "format": "int-quantized"}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed"}
    return _rewrite(save_model(folder, "qwen3"), quantize, settings | {"config_groups": {"all": group}, "ignore": []})


def _by_library(folder, settings):
    plain = save_model(folder / "plain", "qwen3", hidden_size=64)
    transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return stock_model(folder)


def torchao(folder):
    method = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2)
    return _by_library(folder, transformers.TorchAoConfig(method, modules_to_not_convert=[]))


def bitsandbytes_4(folder):
    pytest.importorskip("bitsandbytes")
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": []}
    return _by_library(folder, transformers.BitsAndBytesConfig(**options))


def bitsandbytes_8(folder):
    pytest.importorskip("bitsandbytes")
    return _by_library(folder, transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=[]))
