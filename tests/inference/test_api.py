"""The Python API's prompts, batches and refusals, and heads that name their target."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers.templates import TOOLS
from helpers.tiny import VOCAB, make_tokenizer, random_tokens, reference_reply, stock_model
from safetensors.torch import load_file

import drafthead
from drafthead.model.fused import FusedTarget

TOKENIZER = make_tokenizer(TOOLS)
TOKENIZER.pad_token, TOKENIZER.padding_side = TOKENIZER.eos_token, "left"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "add"}}


@pytest.fixture(scope="module")
def decoder(model_folder, finished_run):
    return drafthead.load(model_folder(), [finished_run / "head", "ngram"], tokenizer=TOKENIZER, nodes=6)


@pytest.fixture(scope="module")
def expected(model_folder):
    """transformers' reply to token ids, or to messages under its own rendering of the template."""
    model = stock_model(model_folder())

    def reply(prompt, **options):
        if isinstance(prompt[0], dict):
            prompt = TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, **options)["input_ids"]
        return reference_reply(model, prompt, 8)

    return reply


def tokens(decoder, prompt, **options):
    return decoder.generate(prompt, max_new_tokens=8, **options).token_ids


def test_token_ids_are_taken_as_they_are_in_every_form(decoder, expected):
    ids = TOKENIZER("the cat sat")["input_ids"]
    padded = TOKENIZER("the cat sat", padding="max_length", max_length=20, return_tensors="pt")
    forms = [ids, tuple(ids), [ids], np.array(ids), torch.tensor(ids), torch.tensor([ids]), list(torch.tensor(ids))]
    forms += [TOKENIZER("the cat sat"), padded]
    assert [tokens(decoder, form) for form in forms] == [expected(ids)] * len(forms)
    assert "".join(decoder.stream(padded, max_new_tokens=np.int64(8))) == TOKENIZER.decode(expected(ids))


def test_tools_and_their_calls_reach_the_template(decoder, expected):
    def f():
        """Do."""

    def called(arguments, **content):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        return [*HELLO, {"role": "assistant", "tool_calls": [call], **content}, {"role": "tool", "content": "3"}]

    for tools in ([TOOL], [f]):
        assert tokens(decoder, "Hello", tools=tools) == expected(HELLO, tools=tools) != expected(HELLO)
    as_from_openai = called('{"a": 1}', content=None)
    assert tokens(decoder, as_from_openai, tools=[TOOL]) == expected(called({"a": 1}, content=""), tools=[TOOL])


def test_a_template_without_tools_refuses_them(model_folder):
    with pytest.raises(drafthead.InputError, match="ignores tools"):
        drafthead.load(model_folder()).generate("Hello", tools=[TOOL])


def test_a_batch_shares_its_passes_and_gives_transformers_replies_in_order(decoder, expected, monkeypatch):
    rows, extend = [], FusedTarget.extend
    monkeypatch.setattr(FusedTarget, "extend", lambda *a: rows.append(len(a[1].slots)) or extend(*a))
    ids = [random_tokens(length, length) for length in (3, 40, 9)]
    replies = decoder.generate_batch([ids[0], "Hello", torch.tensor(ids[1]), HELLO, ids[2]], max_new_tokens=8)
    assert [reply.token_ids for reply in replies] == list(map(expected, [ids[0], HELLO, ids[1], HELLO, ids[2]]))
    assert max(rows) == 5
    rows.clear()
    texts = ["the cat", "a dog ran to the river", "sum"]
    replies = decoder.generate_batch(
        TOKENIZER(texts, padding=True, return_tensors="pt"), max_new_tokens=8, batch_size=2
    )
    assert [reply.token_ids for reply in replies] == list(map(expected, TOKENIZER(texts)["input_ids"]))
    assert max(rows) == 2 and decoder.generate_batch([]) == []


def test_a_sampled_batch_equals_its_prompts_one_by_one(decoder):
    options, prompts = {"temperature": 1.0, "max_new_tokens": 16, "stop": ["e", "t"]}, ["Hi", "Hi", "the sum?", "a"]
    half_read = decoder.stream("Hello", max_new_tokens=8)
    first = next(half_read)
    replies = decoder.generate_batch(iter(prompts), **options)
    assert first + "".join(half_read) == decoder.generate("Hello", max_new_tokens=8).text
    assert len({reply.seed for reply in replies}) == len(prompts)
    for prompt, reply in zip(prompts * 2, replies + decoder.generate_batch(prompts, seed=5, **options), strict=True):
        alone = decoder.generate(prompt, seed=reply.seed, **options)
        assert (reply.text, reply.token_ids, reply.finish_reason) == (alone.text, alone.token_ids, alone.finish_reason)


def test_a_wrong_argument_of_a_request_is_named(decoder):
    for arguments, words in (
        ({"temprature": 1}, "no argument temprature. Did you mean temperature"),
        ({"do_sample": True}, "no argument do_sample. A temperature"),
        ({"temperature": "hot"}, "temperature must be a number, not 'hot'"),
        ({"top_p": 2}, "top_p must be above 0"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"max_new_tokens": 0}, "max_new_tokens must be 1 or more"),
        ({"max_new_tokens": None}, "max_new_tokens must be a whole number"),
        ({"seed": True}, "seed must be a whole number"),
        ({"stop": [1]}, "stop must be"),
        ({"tools": "add"}, "tools must be"),
        ({"tools": [lambda x: x]}, "Cannot read tools"),
        ({"prompt": [5], "tools": [TOOL]}, "tools go into the chat template"),
        ({"prompt": None}, "prompt must be"),
        ({"prompt": b"Hi"}, "prompt must be"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [5, VOCAB]}, f"prompt holds the token id {VOCAB}"),
        ({"prompt": [-1]}, "prompt holds the token id -1"),
        ({"prompt": torch.ones(3)}, "prompt must be .* holds a float"),
        ({"prompt": ["Hi", "there"]}, "prompt holds 2 prompts. Use generate_batch"),
        ({"prompt": {"input_ids": [5, 6], "attention_mask": [1]}}, "attention_mask"),
        ({"prompt": [{"role": "user", "content": 5}]}, "content of message 0"),
        ({"prompt": [*HELLO, {"role": "user", "contnt": "Hi"}]}, "Item 1 of the prompt"),
    ):
        arguments = {"prompt": "Hi", **arguments}
        for method in (decoder.generate, decoder.stream):
            with pytest.raises(drafthead.InputError, match=words):
                method(**arguments)
        with pytest.raises(drafthead.InputError, match=words):
            decoder.generate_batch(["Hi", arguments.pop("prompt")], **arguments)
    for prompts, options, words in (
        ("Hi", {}, "prompts must be a list"),
        (HELLO, {}, "prompts holds the tokens or messages of one prompt"),
        (["Hi", ""], {}, r"prompts\[1\].*empty"),
        (["Hi"], {"batch_size": 0}, "batch_size"),
    ):
        with pytest.raises(drafthead.InputError, match=words):
            decoder.generate_batch(prompts, **options)


def test_a_wrong_argument_of_load_is_named_without_the_weights(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    for arguments, words in (
        ({"torch_dtype": torch.float32}, "no argument torch_dtype. Did you mean dtype"),
        ({"temperature": 1.0}, "load has no argument temperature"),
        ({"nodes": "8"}, "nodes must be a whole number"),
        ({"dtype": torch.int8}, "Unknown dtype 'int8'"),
        ({"dtype": 16}, "dtype must be a string or a torch.dtype"),
        ({"device": torch.device("meta")}, "Unsupported device"),
        ({"drafter": folder, "draft_device": "gpu"}, "Unknown draft_device"),
        ({"backend": None}, "backend must be a string"),
        ({"drafter": [1]}, "drafter must be"),
        ({"tuned": 1}, "tuned must be"),
        ({"tokenizer": "gpt2"}, "tokenizer must be"),
        ({"template_args": "{}"}, "template_args must be"),
        ({"target": 1}, "target must be"),
        ({"target": None, "drafter": "ngram"}, "Give target, or as drafter a head"),
        ({"target": None, "drafter": folder}, "does not name one. Give target"),
    ):
        with pytest.raises(drafthead.InputError, match=words):
            drafthead.load(**{"target": folder, **arguments})


def test_a_head_is_enough(finished_run, expected, cli):
    head = finished_run / "head"
    for decoder in (
        drafthead.load(head, nodes=4, dtype=torch.float32, device=torch.device("cpu")),
        drafthead.load(finished_run, "ngram", nodes=4),
        drafthead.load(drafter=["ngram", head], nodes=4),
    ):
        assert tokens(decoder, "Hello") == expected(HELLO) and "eagle3" in decoder._plan.drafter.description["type"]
    outcome = cli("generate", "--drafter", head, "--prompt", "Hello", "--max-new-tokens", 8, "--json")
    assert json.loads(outcome.out)["token_ids"] == expected(HELLO)
    cli("serve", "--drafter", head, "--max-length", 999).refused("the target's context of 256")
    cli("generate", "--prompt", "Hello").refused("Give --target")


def test_a_head_that_has_left_its_run_cannot_name_a_local_target(finished_run, model_folder, cli, tmp_path):
    head = shutil.copytree(finished_run / "head", tmp_path / "head")
    cli("generate", "--drafter", head, "--prompt", "Hello").refused("trained on a local model, llama", "--target")
    config = json.loads((head / "config.json").read_text())
    config["drafthead"]["target"] |= {"name": str(tmp_path / "planted"), "revision": "1"}
    (head / "config.json").write_text(json.dumps(config))
    shutil.copytree(model_folder(), tmp_path / "planted@1")
    with pytest.raises(drafthead.InputError, match="Give target"):
        drafthead.load(head)


@pytest.mark.parametrize("named_in", ["config.json", "model.safetensors.index.json"])
def test_the_target_that_a_head_names_cannot_have_a_pickle_read(named_in, finished_run, model_folder, tmp_path):
    target, head = shutil.copytree(model_folder(), tmp_path / "model"), tmp_path / "head"
    shutil.copytree(finished_run / "head", head)
    torch.save(tensors := load_file(target / "model.safetensors"), target / "adapter_model.bin")

    def add(path, **settings):
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))

    add(head / "config.json", base_model_name_or_path=str(target))
    if named_in == "config.json":
        add(target / named_in, transformers_weights="adapter_model.bin")
    else:
        (target / "model.safetensors").rename(target / "model-1.safetensors")
        add(target / named_in, metadata={}, weight_map=dict.fromkeys(tensors, "adapter_model.bin"))
    with pytest.raises(drafthead.InputError, match=r"adapter_model\.bin\. Pickled"):
        drafthead.load(head)
