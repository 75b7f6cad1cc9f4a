"""GGUF files as targets: their numbers against transformers, and the refusal of all that would compute others."""

import random
import struct
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from helpers.common import by_default
from helpers.doubles import Oracle, saved_head
from helpers.fake_cuda import FakeCuda
from helpers.gguf_files import MODELS, TEXTS, Converted, trained_vocabulary
from helpers.tiny import BOS, END, VOCAB, make_tokenizer, random_tokens
from torch.testing import assert_close
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import drafthead
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, TreeConfig
from drafthead.inference.sequence import Request
from drafthead.kernels.quantized import Quantized
from drafthead.model.gguf.reader import read_gguf
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_hf_model, load_target
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.errors import InputError, RunError

pytestmark = pytest.mark.filterwarnings("ignore:The kernels do not read")

MIXED = (Kind.Q8_0, Kind.Q4_0, Kind.Q5_1, Kind.F16, Kind.Q5_0, Kind.MXFP4, Kind.Q4_1)
TOKENS, CPU = random_tokens(48), torch.device("cpu")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return cache(lambda name="llama", kinds=MIXED: Converted(tmp_path_factory.mktemp(name), name, kinds))


@pytest.fixture
def opened(converted, tmp_path):
    def open_(name="llama", kinds=MIXED, **changes):
        return ModelInfo(str(converted(name, kinds).write(tmp_path / "a.gguf", **changes)))

    return open_


def logits_of(target):
    batch, last = ForwardBatch.of_spans([0], [TOKENS], target.device), target.last_layer
    return target.logits(target.extend(batch, target.new_cache(), [last])[last])[0].cpu()


def expected_of(source):
    return source.model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_file_computes_what_its_numbers_do_in_transformers(converted, opened, name, no_kernels):
    model_info, expected = opened(name), expected_of(converted(name))
    widened = load_hf_model(model_info, torch.float32, CPU)
    assert_close(widened(torch.tensor([TOKENS])).logits[0], expected, atol=2e-4, rtol=0)
    target = load_target(model_info, device="cpu")
    assert target.backend == "fused"
    assert_close(logits_of(target), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", by_default(MODELS, "llama3", "qwen3moe", "qwen35"))
def test_the_kernels_stay_near_the_widened_model(tmp_path, name):
    """They round activations to 8 bits. With all experts in use, that cannot send a token to another one."""
    changes = {key: 4 for key in MODELS[name][2] if key == "num_experts_per_tok"}
    file = (source := Converted(tmp_path / "model", name, MIXED, initializer_range=0.1, **changes)).write(
        tmp_path / "a"
    )
    found, expected = logits_of(load_target(ModelInfo(str(file)), device="cpu")), expected_of(source)
    assert (found - expected).abs().mean() < (0.08 if "35" in name else 0.03) * expected.std()


@pytest.mark.parametrize("name", by_default(MODELS, "llama", "qwen35moe"))
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 5}])
def test_drafts_never_change_the_tokens(opened, name, sampling):
    target, request = (
        load_target(opened(name), device="cpu"),
        Request(TOKENS[:9], 24, SamplingParams(**sampling), frozenset()),
    )
    (plain,) = Engine(target).run([request])
    drafter = Oracle([*request.prompt, *plain.tokens], accuracy=0.8)
    (drafted,) = Engine(target, drafter, FixedPolicy(TreeConfig(12, 5))).run([request])
    assert drafted.tokens == plain.tokens and len(drafted.accepted) < len(plain.tokens) - 2


def test_decoding_widens_neither_the_embedding_nor_the_output_layer(converted, tmp_path, target, monkeypatch):
    file, head = converted("llama", (Kind.Q8_0,)).write(tmp_path / "a.gguf"), saved_head(target, tmp_path)
    decoder, widened, rows = drafthead.load(file, head, device="cpu"), Quantized.widened, []
    plain = drafthead.load(file, device="cpu").generate("the cat", max_new_tokens=8)
    monkeypatch.setattr(Quantized, "widened", lambda self: rows.append(len(self)) or widened(self))
    assert decoder.generate("the cat", max_new_tokens=8).token_ids == plain.token_ids
    assert max(rows, default=0) < VOCAB


def test_a_loaded_target_no_longer_reads_its_file(opened):
    target = load_target(model_info := opened("qwen3moe"), device="cpu")
    before = logits_of(target)
    with model_info.folder.open("r+b") as file:
        file.write(bytes(model_info.file_bytes))
    assert torch.equal(logits_of(target), before)


def test_a_file_that_must_be_widened_says_so_and_is_budgeted_so(opened, recwarn, monkeypatch):
    monkeypatch.setattr("drafthead.runtime.memory.available_memory", lambda: 100_000)
    load_target(opened(kinds=(Kind.Q4_0,)), device="cpu")
    assert not recwarn
    with pytest.raises(RunError, match="out of memory"):
        load_target(opened(kinds=(Kind.MXFP4,)), device="cpu")
    assert "do not read MXFP4" in str(recwarn.pop().message)


def test_weights_are_never_rounded_again(converted, opened):
    with pytest.raises(InputError, match="would round its weights again"):
        load_target(opened(), "bfloat16", "cpu")
    with FakeCuda():
        target = load_target(opened(), device="cuda")
        assert target.dtype == torch.float32 and target.device.type == "cuda"
        assert_close(logits_of(target), expected_of(converted()), atol=2e-4, rtol=0)
        assert load_target(opened(kinds=(Kind.BF16,)), device="cuda").dtype == torch.bfloat16


def test_the_transformers_backend_and_split_files(converted, tmp_path):
    first = converted().write(tmp_path / "a.gguf", parts=3)
    target = load_target(ModelInfo(str(first).replace("00001-of", "00002-of")), "auto", "cpu", "transformers")
    assert_close(logits_of(target), expected_of(converted()), atol=2e-4, rtol=0)
    (last := tmp_path / "a-00003-of-00003.gguf").write_bytes((tmp_path / "a-00002-of-00003.gguf").read_bytes())
    with pytest.raises(InputError, match="do not belong together"):
        ModelInfo(str(first))
    last.unlink()
    with pytest.raises(InputError, match=r"00003\.gguf is missing"):
        ModelInfo(str(first))


def test_the_reader_agrees_with_the_gguf_package(converted, tmp_path):
    path = converted("qwen3moe").write(tmp_path / "a.gguf", {"scores": [0.5, 2.0], "flags": [True, False]})
    ours, theirs = read_gguf(path), gguf.GGUFReader(path)
    assert ours.metadata == {key: field.contents() for key, field in theirs.fields.items() if "GGUF." not in key}
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        stored, values = ours.tensors[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(stored.rows().widened().view(stored.shape).numpy(), values)


@pytest.mark.parametrize(
    ("size", "factor", "high", "context"), [(128, 8, 4, 8192), (64, 32, 4, 8192), (128, 4, 6, 2048)]
)
def test_llama_3s_scaling_is_recovered_from_its_divisors(tmp_path, size, factor, high, context):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": float(factor), "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": float(high), "original_max_position_embeddings": context}
    sizes = {"head_dim": size, "max_position_embeddings": 131072, "rope_parameters": rope}
    file = Converted(tmp_path / "model", "llama3", num_hidden_layers=1, **sizes).write(tmp_path / "a.gguf")
    assert_close(*(LlamaRotaryEmbedding(each).inv_freq for each in (ModelInfo(str(file)).config, LlamaConfig(**sizes))))
    assert ModelInfo(str(file)).config.rope_parameters == rope


def test_the_tokenizer_is_the_originals_without_the_padding(tmp_path):
    source = Converted(tmp_path / "model", vocab_size=VOCAB + 12)
    ours, original = ModelInfo(str(source.write(tmp_path / "a.gguf"))), ModelInfo(str(source.folder))
    assert ours.tokenizer_hash == original.tokenizer_hash and ours.end_tokens == {END}
    assert ours.tokenizer.get_vocab() == original.tokenizer.get_vocab()
    for text in TEXTS:
        assert ours.tokenizer.encode(text) == (tokens := original.tokenizer.encode(text))
        assert ours.chat().decode_text([*tokens, VOCAB + 3]) == original.chat().decode_text(tokens)
        messages = [{"role": "user", "content": text}]
        assert ours.chat().encode_prompt(messages) == original.chat().encode_prompt(messages)


def test_sentencepiece_has_a_space_after_each_control_token_and_bytes_for_the_rest(tmp_path):
    file = Converted(tmp_path / "model", vocab_size=560).write(tmp_path / "a.gguf", trained_vocabulary(None, 560))
    model_info = ModelInfo(str(file))
    pieces = model_info.tokenizer.convert_ids_to_tokens(model_info.tokenizer.encode("a<|turn|>🦙"))
    assert "".join(pieces) == "<s>▁a<|turn|>▁<0xF0><0x9F><0xA6><0x99>"
    for text in TEXTS[:4]:
        assert model_info.chat().decode_text(model_info.tokenizer.encode(text)) == text
    assert model_info.end_tokens == {2}  # its "</s>" is an ordinary token


def test_end_tokens_and_the_start_token_follow_llama_cpp(converted, opened):
    tokens = [text.replace("<|turn|>", "<|eot_id|>") for text in converted().metadata["tokenizer.ggml.tokens"]]
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eom_token_id": 7}
    model_info = opened(metadata=changes | {"tokenizer.chat_template": "{{ messages[0].content }}"})
    assert model_info.end_tokens == {1, END, 7}
    plain = make_tokenizer().encode("the cat", add_special_tokens=False)
    assert model_info.chat().encode_prompt([{"role": "user", "content": "the cat"}]) == [BOS, *plain]


def _zeros(*shape):
    return np.zeros(shape, np.float32), Kind.F32


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.architecture": "gemma3"}, {}, "architecture 'gemma3'"),
        ({"general.architecture": "eagle3"}, {}, "holds a draft head"),
        ({"general.type": "adapter"}, {}, "type 'adapter'"),
        ({"llama.attention.sliding_window": 8}, {}, "sets llama.attention.sliding_window"),
        ({"prism.hadamard.version": 1}, {}, "sets prism.hadamard"),
        ({"llama.attention.causal": False}, {}, "causal = False"),
        ({"llama.rope.dimension_count": 4}, {}, "dimension_count = 4"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, {}, "has no llama.attention.layer_norm"),
        ({"llama.embedding_length": "wide"}, {}, "embedding_length = 'wide'"),
        ({"llama.block_count": 2**30}, {}, "lacks the tensors"),
        ({"llama.block_count": 3}, {}, "blk.3.attn_k.weight', for which"),
        ({"llama.expert_count": 2**30, "llama.expert_used_count": 1}, {}, "experts"),
        ({"tokenizer.ggml.pre": None}, {}, "tokenizer.ggml.pre is None"),
        ({"tokenizer.ggml.tokens": ["a"]}, {}, "tokenizer.ggml.tokens that fits"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up"),
        ({}, {"blk.1.ffn_up.weight": _zeros(32, 64)}, r"shape \[32, 64\]"),
        ({}, {"blk.1.ffn_up.scale": _zeros(1)}, "ffn_up.scale"),
        ({}, {"blk.1.ffn_up.weight": (np.zeros((64, 32), np.int32), Kind.I32)}, "type I32"),
        ({}, {"rope_freqs.weight": (np.float32([1, 5, 2, 7]), Kind.F32)}, "another way than Llama 3"),
        ({"llama.rope.scaling.factor": 2.0}, {"rope_freqs.weight": _zeros(4)}, "rope_freqs"),
    ],
)
def test_what_would_be_another_model_is_refused_at_once(opened, metadata, tensors, words):
    with pytest.raises(InputError, match=words):
        opened(metadata=metadata, tensors=tensors)


def test_an_mtp_layer_is_left_out(converted, opened):
    tensors = {"blk.4.nextn.enorm.weight": _zeros(32), "blk.4.attn_norm.weight": _zeros(32)}
    model_info = opened("qwen35", metadata={"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}, tensors=tensors)
    logits = load_hf_model(model_info, torch.float32, CPU)(torch.tensor([TOKENS])).logits[0]
    assert_close(logits, expected_of(converted("qwen35")), atol=2e-4, rtol=0)


def test_a_damaged_vocabulary_is_refused(converted, opened):
    tokens = converted().metadata["tokenizer.ggml.tokens"]
    longest = max(tokens, key=len)
    for key, value in (("merges", [f"{longest} {longest}"]), ("merges", ["a"]), ("tokens", [*tokens[:-1], "a"])):
        with pytest.raises(InputError, match="convert it again"):
            opened(metadata={f"tokenizer.ggml.{key}": value}).chat()


def test_weights_that_are_not_numbers_are_refused(opened):
    with pytest.raises(InputError, match="not finite"):
        load_target(
            opened(tensors={"blk.2.ffn_norm.weight": (np.full(32, np.nan, np.float32), Kind.F32)}), device="cpu"
        )


def test_a_damaged_file_is_refused_and_never_crashes(converted, tmp_path):
    whole, path, draw = converted().write(tmp_path / "a.gguf").read_bytes(), tmp_path / "b.gguf", random.Random(0)
    header = min(tensor.offset for tensor in read_gguf(tmp_path / "a.gguf").tensors.values())
    start = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"
    for content, words in (
        *((whole[:size], "cut off") for size in (4, 30, header // 2, header, len(whole) - 64)),
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60), "more than"),
        (start + struct.pack("<IIQ", 9, 8, 2**60), "more than"),
        (start + struct.pack("<IQ", 8, 2**64 - 1), "past the end"),
        (start + struct.pack("<IIQ", 9, 9, 1) * 100, "type 9"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=words):
            ModelInfo(str(path))
    refused = 0
    for _ in range(150):
        content = bytearray(whole)
        content[draw.randrange(header)] = draw.randrange(256)
        path.write_bytes(content)
        try:
            ModelInfo(str(path)).tokenizer.encode(TEXTS[0])
        except InputError:
            refused += 1
    assert refused > 50
