"""Prompts with images in the decoder and the server, against transformers' own processor and `generate`."""

import io
import json
import shutil
from dataclasses import replace
from importlib.util import find_spec

import PIL.Image
import pytest
import torch
from helpers import loopback
from helpers.common import thorough
from helpers.doubles import random_head
from helpers.fake_cuda import FakeCuda
from helpers.serving import serving
from helpers.vision import data_url, encoded, message, picture, stock_inputs, stock_reply

import drafthead
from drafthead.data.reader import read_conversations
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.scheduler import Limits
from drafthead.inference.server.request_log import RequestLog
from drafthead.model import vision
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.runtime.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*chains", "error:A CUDA graph", "ignore:The GPU kernels are off")

QUESTION = "What is the answer?"
SAME_TOKENS = [[message(picture(seed), QUESTION)] for seed in (0, 1)]  # they differ only in their pixels
TWO_TURNS = [
    message("the cat", picture(2), "and the dog"),
    message("sat on the mat", role="assistant"),
    message(picture(3, (24, 32)), picture(2), "\nWhat is this?"),
]
PROMPTS = [*SAME_TOKENS, TWO_TURNS, [message(QUESTION)], SAME_TOKENS[0]]


def opened(folder, backend="auto", device="cpu"):
    model_info = ModelInfo(str(folder))
    return DecoderPlan(model_info), load_target(model_info, "float32", device, backend)


def drafting_engine(target, **options):
    tree = fixed_tree(chain=3) if target.chains_only else fixed_tree(6, 3)
    return Engine(target, head_drafter(random_head(target), target), FixedPolicy(tree), **options)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("idefics3", "fused"),  # tiles, with text between them
        ("qwen3_vl", "transformers"),  # multimodal RoPE, and features that are added to the first layers
        ("qwen3_5", "fused"),  # multimodal RoPE on a part of each head, beside recurrent layers
        ("gemma4", "transformers"),  # an image's tokens see each other, across a sliding window
        thorough("idefics3", "transformers"),
        thorough("qwen3_5", "transformers"),
        thorough("qwen3_vl", "auto"),
        *(thorough(name, "auto") for name in ("llava", "qwen2_5_vl", "gemma3", "mistral3")),
    ],
)
def test_tokens_and_features_are_those_of_transformers(wrapper_of, name, backend):
    if name == "mistral3" and not find_spec("torchvision"):
        pytest.skip("its processor needs torchvision")
    folder, model, processor = wrapper_of(name)
    plan, target = opened(folder, backend)
    requests = [plan.request(messages, 10) for messages in PROMPTS]
    expected = [stock_reply(model, processor, messages, 10) for messages in PROMPTS[:-1]]
    assert requests[0].prompt == requests[1].prompt and expected[0] != expected[1]
    for limits in (Limits(), Limits(prefill_chunk=7)):
        replies = drafting_engine(target, batch_size=4, limits=limits).run(requests)
        assert [reply.tokens for reply in replies] == [*expected, expected[0]]
        assert replies[1].cached_tokens <= requests[1].images[0].start
    if not target.model_info.chains_only:  # a recurrent state is not shared
        assert replies[-1].cached_tokens >= requests[0].images[0].end

    inputs = stock_inputs(processor, TWO_TURNS)
    assert requests[2].prompt == inputs["input_ids"][0].tolist()
    states = model(**inputs, output_hidden_states=True).hidden_states
    for layer, ours in vision.features_with_images(target, requests[2].prompt, requests[2].images, [1, 2, 4]).items():
        torch.testing.assert_close(ours, states[layer][0], atol=1e-3, rtol=1e-3)


def test_a_reply_that_is_preempted_or_split_inside_an_image_stays_the_same(wrapper_of, monkeypatch):
    folder, model, processor = wrapper_of("qwen3_vl")
    plan, target = opened(folder)
    monkeypatch.setattr(vision, "MAX_UNSPLIT_TOKENS", 1)
    engine = Engine(target, limits=Limits(prefill_chunk=5))
    sequence = engine.add(replace(plan.request(TWO_TURNS, 10), cache_scope=None))
    while len(sequence.tokens) < 4:
        engine.step()
    engine.scheduler.preempt([sequence])
    assert engine.finish([sequence])[0].tokens == stock_reply(model, processor, TWO_TURNS, 10)


@pytest.mark.parametrize("name", [thorough("idefics3"), thorough("qwen3_5")])
def test_graphs_give_the_same_tokens(wrapper_of, name):
    folder, model, processor = wrapper_of(name)
    expected = [stock_reply(model, processor, messages, 10) for messages in PROMPTS]
    with FakeCuda():
        plan, target = opened(folder, device="cuda")
        engine = drafting_engine(target, batch_size=2)
        assert [reply.tokens for reply in engine.run([plan.request(each, 10) for each in PROMPTS])] == expected
        assert engine.runner.graphs.counts["replayed"]


def test_an_image_is_encoded_once_within_a_scope_and_never_across_scopes(wrapper_of, monkeypatch):
    plan, target = opened(wrapper_of()[0])
    encoded_images, encode = [], vision.Vision._encode
    monkeypatch.setattr(vision.Vision, "_encode", lambda *given: encoded_images.append(1) or encode(*given))
    engine, counts = Engine(target, limits=Limits(prefill_chunk=7)), []
    for text, scope in [("a", "one"), ("b", "one"), ("a", "two"), ("a", None), ("a", None)]:
        engine.run([replace(plan.request([message(text, picture(0))], 1), cache_scope=scope)])
        counts.append(len(encoded_images))
    assert counts == [1, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cross_attention_states": torch.ones(1)}, "also takes cross_attention_states"),
        ({"position_ids": torch.ones(1, 3, dtype=torch.long)}, "positions of an image"),
        ({"attention_mask": torch.ones(1, 1, 30, 30, dtype=torch.bool)}, "attend to later ones|not causal"),
    ],
)
def test_a_wrapper_that_does_more_with_an_image_is_refused(wrapper_of, change, words):
    plan, target = opened(wrapper_of()[0])
    language_model = vision.vision_of(target)._wrapper.model.text_model
    language_model.register_forward_pre_hook(lambda _, args, given: (args, given | change), with_kwargs=True)
    with pytest.raises(InputError, match=words):
        Engine(target).run([plan.request(SAME_TOKENS[0], 2)])
    with serving(target) as served:
        refused = served.chat(messages=[{"role": "user", "content": [url_part(data_url(picture(0)))]}])
        assert refused.status_code == 400 and "Images cannot be given" in refused.text
        assert served.chat().status_code == 200


def test_the_python_api_takes_images_in_every_form(wrapper_of, model_folder, tmp_path):
    folder, model, processor = wrapper_of()
    image, whole = picture(0), {"do_image_splitting": False}
    image.save(path := tmp_path / "a.png")
    expected = stock_reply(model, processor, SAME_TOKENS[0], 8, **whole)
    assert expected != stock_reply(model, processor, SAME_TOKENS[0], 8)
    for target in (folder, type(model).from_pretrained(folder)):
        decoder = drafthead.load(target, "ngram", device="cpu", template_args={"processor_kwargs": whole})
        for given in (image, [path], [str(path)], encoded(image), data_url(image)):
            assert decoder.generate(QUESTION, images=given, max_new_tokens=8).token_ids == expected
    for given in (image, (image,), path, str(path)):
        messages = [{"role": "user", "content": QUESTION, "images": given}]
        assert decoder.generate(messages, max_new_tokens=8).token_ids == expected
    assert decoder.generate_batch(SAME_TOKENS, max_new_tokens=8)[0].token_ids == expected
    refusals = {
        "processor's result": lambda: decoder.generate(stock_inputs(processor, SAME_TOKENS[0])),
        "token ids": lambda: decoder.generate([5, 6], images=image),
        "1 image for 2": lambda: decoder.generate("<image><image>", images=image),
        "download it": lambda: decoder.generate(QUESTION, images="http://127.0.0.1:9/a.png"),
        "damaged": lambda: decoder.generate(QUESTION, images=PIL.Image.open(io.BytesIO(encoded(image)[:-60]))),
        "of type Tensor": lambda: decoder.generate([message(torch.zeros(3, 8, 8), QUESTION)]),
        "reads only text": lambda: drafthead.load(model_folder()).generate(QUESTION, images=image),
        "has do_splitting": lambda: DecoderPlan(
            ModelInfo(str(folder)), template_args={"processor_kwargs": {"do_splitting": False}}
        ).request(SAME_TOKENS[0]),
    }
    for words, call in refusals.items():
        with pytest.raises(InputError, match=words):
            call()


def test_generate_takes_images_and_a_wrapper_needs_no_processor_for_text(wrapper_of, cli, tmp_path):
    folder, model, processor = wrapper_of()
    picture(0).save(path := tmp_path / "a.png")
    options = ["generate", "--prompt", QUESTION, "--max-new-tokens", 8, "--json", "--device", "cpu"]
    reply = json.loads(cli(*options, "--target", folder, "--image", path).out)
    assert reply["token_ids"] == stock_reply(model, processor, SAME_TOKENS[0], 8)
    cli(*options, "--target", folder, "--image", tmp_path / "b.png").refused("b.png does not exist")
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    reply = json.loads(cli(*options, "--target", bare).out)
    assert reply["token_ids"] == stock_reply(model, processor, [message(QUESTION)], 8)
    cli(*options, "--target", bare, "--image", path).refused("processor")


def url_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def test_the_server_takes_inline_images_within_its_limits_and_nothing_else(wrapper_of, tmp_path):
    folder, model, processor = wrapper_of()
    picture(0).save(path := tmp_path / "a.png")
    inline, fetched, log = url_part(data_url(picture(0))), [], RequestLog(tmp_path / "log.jsonl")
    with (
        loopback.serving(lambda *_: fetched.append(1) or (200, path.read_bytes(), {})) as url,
        serving(opened(folder)[1], log=log, max_images=2, max_image_megapixels=0.01) as served,
    ):

        def ask(*parts, **body):
            content = [*parts, {"type": "text", "text": QUESTION}]
            return served.chat(messages=[{"role": "user", "content": content}], temperature=0, **body)

        for seed, messages in enumerate(SAME_TOKENS):
            answer = ask(url_part(data_url(picture(seed))), return_token_ids=True).json()
            assert answer["choices"][0]["token_ids"] == stock_reply(model, processor, messages, 8)
        paths = [url_part(str(path)), url_part(path.as_uri()), {"type": "image", "path": str(path)}]
        refusals = [
            *((ask(part), "not inline data") for part in (*paths, url_part(f"{url}/a.png"), {"image": "missing"})),
            (ask(inline, inline, inline), "limit of 2"),
            (ask(url_part(data_url(PIL.Image.new("1", (101, 100))))), "limit of 10,000"),
            (ask(url_part(data_url(PIL.Image.new("1", (201, 1))))), "200 to 1"),
            (ask(url_part("data:image/png;base64,!!")), "base64"),
            (ask(url_part("data:image/png;base64,AAAA")), "none of the formats"),
            (ask(url_part(data_url(picture(0))[:-60])), "damaged"),
            (ask({"type": "image"}), "no content"),
            (ask(url_part(data_url(picture(0)), detail="low")), "detail"),
            (ask(inline, chat_template_kwargs={"processor_kwargs": {}}), "processor_kwargs"),
        ]
    for response, words in refusals:
        assert response.status_code == 400 and words in response.text, response.text
    assert not fetched
    log.close()
    logged = read_conversations(tmp_path / "log.jsonl")
    assert [row.images[0].read() for row in logged] == [encoded(picture(seed)) for seed in (0, 1)]


@pytest.mark.parametrize("missing", ["processor", "vision tower"])
def test_the_server_tells_no_client_where_its_model_is(wrapper_of, tmp_path, missing):
    ignored = shutil.ignore_patterns("*processor*") if missing == "processor" else None
    folder = shutil.copytree(wrapper_of()[0], tmp_path / "model", ignore=ignored)
    with serving(opened(folder)[1]) as served, pytest.warns(UserWarning, match="Cannot read"):
        (folder / "model.safetensors").unlink()
        refused = served.chat(messages=[{"role": "user", "content": [url_part(data_url(picture(0)))]}])
    assert refused.status_code == 400 and "no images" in refused.text and str(tmp_path) not in refused.text
