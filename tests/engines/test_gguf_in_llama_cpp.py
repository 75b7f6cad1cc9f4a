"""GGUF targets against llama.cpp's own tokenizer, converter, quantizer and forward pass."""

import os
import random
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType
from helpers.common import DEFAULT_TARGET
from helpers.gguf_files import MODELS, TEXTS, Converted, trained_vocabulary
from helpers.tiny import random_tokens, save_model, stock_model
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from drafthead.engine_check.client import post
from drafthead.model.gguf.tokenizer import _SPLITTINGS
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_hf_model, load_target
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.engine_process import LLAMA_CPP, EngineProcess

pytestmark = pytest.mark.engine

_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}


@pytest.fixture
def folder():
    """It holds llama-server, and for some tests llama-quantize and convert_hf_to_gguf."""
    return Path(os.environ.get("DRAFTHEAD_LLAMA_CPP") or pytest.skip("set DRAFTHEAD_LLAMA_CPP"))


@contextmanager
def served(folder, file):
    flags = ["-t", "1", "-c", "256", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]
    command = [LLAMA_CPP.locate(str(folder)), "-m", str(file), *flags]
    with EngineProcess(LLAMA_CPP, command, file.with_suffix(".log")) as server:
        yield server


def varied_texts(count):
    draw, whole = random.Random(0), "".join(TEXTS)
    pieces = lambda: (whole[(at := draw.randrange(len(whole))) : at + draw.randint(1, 14)] for _ in range(8))  # noqa: E731
    return [*TEXTS, *("".join(pieces()) for _ in range(count))]


@pytest.mark.parametrize("pre", [None, *_SPLITTINGS])
def test_text_is_split_as_llama_cpp_splits_it(folder, tmp_path, pre):
    file = Converted(tmp_path / "model", vocab_size=560).write(tmp_path / "a.gguf", trained_vocabulary(pre, 560))
    tokenizer = ModelInfo(str(file)).tokenizer
    with served(folder, file) as server:
        for text in varied_texts(100):
            theirs = post(server, "/tokenize", {"content": text, "add_special": True})["tokens"]
            assert tokenizer.encode(text) == theirs, text


@pytest.mark.real_model
@pytest.mark.parametrize("name", MODELS)
def test_files_from_its_converter_give_the_original_logits_and_its_own(folder, tmp_path, name):
    _, base, changes = MODELS[name]
    changes = changes | _WIDE | {key: 256 for key in changes if key.endswith("intermediate_size")}
    if "35" in name:
        changes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    original, plain, small = tmp_path / "model", tmp_path / "f32.gguf", tmp_path / "small.gguf"
    if name in ("mistral3", "qwen2", "qwen35moe"):  # the converter would need a vision tower, or Qwen's tokenizer
        Converted(original, name, (GGMLQuantizationType.F32,), **changes).write(plain)
    else:
        save_model(original, base, **changes, vocab_size=49152)
        real = AutoTokenizer.from_pretrained(DEFAULT_TARGET).backend_tokenizer  # the converter knows only real ones
        PreTrainedTokenizerFast(tokenizer_object=real, eos_token="<|im_end|>").save_pretrained(original)
        converting = [original, "--outtype", "f32", "--outfile", plain, *["--no-mtp"] * ("35" in name)]
        subprocess.run([folder / "convert_hf_to_gguf", *converting], check=True)
    tokens = random_tokens(70)
    subprocess.run([folder / "llama-quantize", plain, small, "Q4_K_M", "1"], check=True)

    def ours(file):
        target = load_target(ModelInfo(str(file)), device="cpu")
        batch, last = ForwardBatch.of_spans([0], [tokens], target.device), target.last_layer
        assert target.backend == "fused"
        return target.logits(target.extend(batch, target.new_cache(), [last])[last])[0, -1].log_softmax(0)

    def stock(model):
        return model(torch.tensor([tokens])).logits[0, -1].log_softmax(0)

    def error_of_theirs(file, expected):
        # It reports nothing for a token that is part of a character, so an ASCII one is forced after the softmax.
        request = {"prompt": tokens, "n_predict": 1, "n_probs": 200, "logit_bias": [[70, 100]]}
        with served(folder, file) as server:
            answer = post(server, "/completion", request)
        top = answer["completion_probabilities"][0]["top_logprobs"]
        ids = [each["id"] for each in top]
        return float((torch.tensor([each["logprob"] for each in top]) - expected[ids]).abs().mean())

    expected = stock(stock_model(original))
    assert (ours(plain) - expected).abs().mean() < 1e-3
    assert error_of_theirs(plain, expected) < 1e-2
    widened = stock(load_hf_model(ModelInfo(str(small)), torch.float32, torch.device("cpu")))
    assert (ours(small) - widened).abs().mean() <= 1.5 * error_of_theirs(small, widened) < 0.3
