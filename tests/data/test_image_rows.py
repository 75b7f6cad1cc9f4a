"""Images in data rows: their forms, where they may come from, and a run and an evaluation on them."""

import base64
import json
import shutil
import stat

import pytest
import torch
from helpers.dataset_hub import dataset_hub
from helpers.loopback import serving
from helpers.vision import data_url, encoded, message, picture, stock_inputs, stock_reply

from drafthead.chat import images
from drafthead.data import row_images
from drafthead.data.endpoint.apis import openai_message
from drafthead.data.overlap import history_keys, prompt_key
from drafthead.data.packing import load_batch
from drafthead.data.reader import read_conversations, read_rows, write_conversations
from drafthead.data.sources.spec import Source
from drafthead.data.store import ReplyStore
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

PNG = encoded(picture(0))
BASE64 = base64.b64encode(PNG).decode()


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    (tmp_path / "pictures").mkdir()
    for seed in range(12):
        picture(seed).save(tmp_path / f"pictures/{seed}.png")
    yield
    row_images.allow_hosts(())


def user(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]}


def outcomes(spec):
    return [row.content for row in read_rows(Source.of(spec))]


def test_every_form_of_an_image_gives_the_same_conversation(jsonl, tmp_path):
    import datasets

    name, url = "pictures/0.png", data_url(picture(0))
    rows = [
        user({"type": "image_url", "image_url": {"url": url, "detail": "high"}}),
        user({"type": "image_url", "image_url": {"url": (tmp_path / name).as_uri()}}),
        user({"type": "input_image", "image_url": url}),
        user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
        user({"type": "image", "path": str(tmp_path / name)}),
        user({"type": "image", "image": name}),
        user({"type": "image", "text": None}) | {"images": [name]},
        {"messages": [{"role": "user", "content": "Why?", "images": [BASE64]}]},
        {"conversations": [{"from": "human", "value": "<image>Why?"}], "image": name},
        {"question": "Why?", "Image Path": " pictures\\0.png"},
        {"question": "Why?", "file_name": name},
        {"question": "Why?", "image": BASE64, "image_url": "https://example.invalid/0.png"},
        {"question": "Why?", "images": f"['{name}']"},
    ]
    table = datasets.Dataset.from_dict({"question": ["Why?"], "image": [{"bytes": PNG, "path": "gone.png"}]})
    table.cast_column("image", datasets.Image()).to_parquet(tmp_path / "rows.parquet")
    named = jsonl([{"question": "Why?", "scan": "0.png", "image": "other.png"}], "named")
    specs = [jsonl(rows), tmp_path / "rows.parquet", f"{named}::image=scan::image_folder={tmp_path / 'pictures'}"]
    read = [row for spec in specs for row in read_conversations(spec)]
    assert len(read) == len(rows) + 2 and len({row.id for row in read}) == 1
    assert all(row.prompts[0]["content"] == "<image>Why?" and row.images[0].read() == PNG for row in read)
    assert openai_message(read[-1].prompts[0]) == user({"type": "image_url", "image_url": {"url": url}})["messages"][0]

    write_conversations(tmp_path / "kept/rows.jsonl", read)
    shutil.rmtree(tmp_path / "pictures")
    assert read_conversations(tmp_path / "kept/rows.jsonl") == [
        type(row)(row.turns, row.workload, max_new_tokens=row.max_new_tokens) for row in read
    ]


def test_rows_that_differ_in_their_images_share_no_hash(jsonl):
    rows = [{"prompt": "Why?", "images": [f"pictures/{n}.png" for n in each]} for each in ([0], [1], [0, 1], [1, 0])]
    read = read_conversations(jsonl([*rows, {"prompt": "<image>Why?"}]))
    for key in (lambda row: row.id, prompt_key, lambda row: history_keys(row)[-1]):
        assert len(set(map(key, read))) == 5


def test_a_column_that_holds_no_image_or_is_turned_off_stays_unused(jsonl):
    (tagged,) = read_conversations(jsonl([{"prompt": "Why?", "image": "nginx:1.27"}]))
    (ignored,) = read_conversations(f"{jsonl([{'prompt': 'Why?', 'image': 'gone.png'}])}::image=none")
    assert tagged.id == ignored.id and not tagged.images and ignored.unused_columns == ("image",)
    rows = [{"prompt": "Why?", "image_url": "https://example.invalid/0.png"}, {"prompt": "Why?", "file_name": "a.png"}]
    assert all("::image=none" in str(outcome) for outcome in outcomes(jsonl(rows)))


def test_for_a_target_of_text_a_column_of_images_stays_unused(jsonl, run, tmp_path):
    rows = [{"prompt": f"Why {n}?", "image_url": f"https://example.invalid/{n}.png"} for n in range(12)]
    outcome = run(f"data.sources={jsonl(rows)}", f"eval.data={jsonl(rows[:2], 'test')}", "stages=fetch")
    assert outcome.status == 0 and "10 kept" in outcome.out and "image_url" in outcome.out, outcome


def test_a_bad_image_costs_only_its_row(jsonl, tmp_path, monkeypatch):
    (tmp_path / "notes.png").write_text("not an image")
    (tmp_path / "large.png").write_bytes(PNG + bytes(1000))
    monkeypatch.setattr(images, "MAX_BYTES", len(PNG) + 999)
    reasons = {
        "does not exist": {"prompt": "Why?", "image": "gone.png"},
        "none of the formats": {"prompt": "Why?", "image": "notes.png"},
        "larger than the limit": {"prompt": "Why?", "image": "large.png"},
        "limit of 64": {"prompt": "Why?", "images": ["pictures/0.png"] * 65},
        "1 image for 2": {"prompt": "<image> or <image>?", "image": "pictures/0.png"},
        "no content": user({"type": "image"}),
        "not the user's": {"messages": [{"role": "system", "content": [{"type": "image", "path": "pictures/0.png"}]}]},
    }
    for words, outcome in zip(reasons, outcomes(jsonl(reasons.values())), strict=True):
        assert isinstance(outcome, Exception) and words in str(outcome)


def test_rows_that_others_wrote_name_no_file_outside_their_folder(tmp_path):
    (log := tmp_path / "logs/log.jsonl").parent.mkdir()
    log.write_text(json.dumps({"request": user({"type": "image_url", "image_url": "../pictures/0.png"})}))
    rows = [{"prompt": "Why?", "image": str(tmp_path / "pictures/0.png")}]
    with dataset_hub({"acme/vqa": {"main": {"train": rows}}}, tmp_path / "cache"):
        for spec in (log, "acme/vqa"):
            assert "outside" in str(outcomes(spec)[0])
            assert outcomes(f"{spec}::image_folder={tmp_path / 'pictures'}")[0].images[0].read() == PNG


def test_a_url_is_fetched_only_from_a_host_that_the_flag_allows(jsonl, cli, run, wrapper_of):
    asked = []

    def answer(request, _):
        asked.append(request.path)
        elsewhere = url.replace("127.0.0.1", "localhost")
        moved = {"/moved": "/0.png", "/away": f"{elsewhere}/never", "/loop": "/loop"}.get(request.path)
        return (302, b"", {"Location": moved}) if moved else (200 if request.path == "/0.png" else 404, PNG, {})

    with serving(answer) as url:
        names = ["0.png", "moved", "away", "loop", "gone?key=secret"]
        path = jsonl([{"prompt": f"Why {name}?", "image_url": f"{url}/{name}"} for name in names])
        inspect = ["inspect", path, "--target", wrapper_of()[0], "--json"]
        for flags in ([], ["--allow-image-host", "example.invalid"]):
            summary = json.loads(cli(*inspect, *flags).out)
            assert not summary["kept"] and "--allow-image-host" in summary["dropped"][0]["reason"]
        run(f"target={wrapper_of()[0]}", f"data.sources=[{path}]").refused("--allow-image-host")
        assert not asked
        summary = json.loads(cli(*inspect, "--allow-image-host", "127.0.0.1").out)
    away, loop, gone = (each["reason"] for each in summary["dropped"])
    assert summary["images"]["rows"] == 2 and "/never" not in asked
    assert "localhost" in away and "redirects" in loop and "404" in gone and "secret" not in gone


def image_rows(jsonl):
    return jsonl([{"prompt": "What is the answer?", "image": f"pictures/{seed}.png"} for seed in range(12)])


def test_a_run_trains_on_the_replies_and_features_that_transformers_gives(run, jsonl, wrapper_of, tmp_path):
    folder, model, processor = wrapper_of("qwen3_vl")
    overrides = [f"target={folder}", f"data.sources=[{image_rows(jsonl)}]", "data.temperatures=[0]", "dtype=float32"]
    overrides += ["data.max_new_tokens=8", "train.epochs=1"]
    assert (outcome := run(*overrides)).status == 0, outcome
    store, target = ReplyStore(tmp_path / "run/replies"), load_target(ModelInfo(str(folder)), "float32", "cpu")
    samples = store.samples(store.manifest()["shards"])
    assert len(samples) == 11 and {stat.S_IMODE(p.stat().st_mode) for p in store.folder.glob("images/*")} == {0o600}
    for sample in samples[:3]:
        (tokens, supervised), (placed,) = store.read(sample), store.read_images(sample)
        messages = [message(placed.image.pixels(), "What is the answer?")]
        assert tokens[supervised].tolist() == stock_reply(model, processor, messages, 8)
        inputs = stock_inputs(processor, messages)
        expected = model(**inputs, output_hidden_states=True).hidden_states[4][0]
        for store.features_match_target in (True, False):  # those that were kept, and those computed in training
            features = load_batch(store, [sample], target, [4])[1][4]
            torch.testing.assert_close(features[: len(expected)], expected, atol=1e-3, rtol=1e-3)

    picture(99).save(tmp_path / "pictures/0.png")
    run(*overrides).refused("data.sources")


def test_kept_replies_follow_their_images_over_several_turns(run, jsonl, wrapper_of, tmp_path):
    folder, _, processor = wrapper_of()

    def dialogue(first, second):
        reply = message("the cat", role="assistant")
        return [message(first, "What?"), reply, message("And", second), reply]

    rows = [{"messages": dialogue(*({"path": f"pictures/{n + k}.png"} for k in (0, 1)))} for n in range(3)]
    options = ["data.replies=keep", "data.template_args.processor_kwargs.do_image_splitting=false"]
    outcome = run(f"target={folder}", f"data.sources=[{jsonl(rows)}]", "stages=[fetch,replies]", *options)
    assert outcome.status == 0, outcome
    store = ReplyStore(tmp_path / "run/replies")
    sample, *_ = store.samples(store.manifest()["shards"])
    (tokens, supervised), placed = store.read(sample), store.read_images(sample)
    messages = dialogue(*(each.image.pixels() for each in placed))[:3]
    prompt = stock_inputs(processor, messages, do_image_splitting=False)["input_ids"][0]
    assert torch.equal(tokens[: len(prompt)], prompt) and supervised[len(prompt) :].all()
    assert processor.tokenizer.decode(tokens[supervised]) == "the cat<|end|>" * 2


@pytest.mark.parametrize("server", ["data.endpoint=URL", "data.engine=vllm"])
def test_a_server_is_never_asked_about_a_prompt_without_its_images(run, jsonl, wrapper_of, server):
    asked = []
    with serving(lambda *_: asked.append(1) or (500, {}, {})) as url:
        options = [f"target={wrapper_of()[0]}", f"data.sources=[{image_rows(jsonl)}]", server.replace("URL", url)]
        run(*options, "stages=[fetch]").refused("images", "data.endpoint")
    assert not asked


def test_eval_records_each_image_apart(evaluate, jsonl, wrapper_of, tmp_path):
    options = ["--target", wrapper_of()[0], "--data", image_rows(jsonl), "--limit", 3, "--drafter", "ngram"]
    live = evaluate(*options, "--nodes", 4)["overall"]
    replayed = evaluate(*options, "--nodes", 4, "--replay", tmp_path / "replay", out="again")["overall"]
    assert len(list((tmp_path / "replay").iterdir())) == 3
    assert live["acceptance_length"] == replayed["acceptance_length"]


def test_a_tools_records_stay_json_whatever_their_keys(jsonl):
    def result(content):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": "{}"}}]}
        rows = [{"messages": [*user()["messages"], call, {"role": "tool", "content": content}]}]
        return read_conversations(jsonl(rows))[0].prompts[-1]

    for record in ({"url": "https://example.invalid"}, {"path": "pictures/0.png"}, {"source": "wiki", "text": "Hi"}):
        assert json.loads(result([record])["content"]) == [record]
    assert result([{"type": "image", "path": "pictures/0.png"}])["images"][0].read() == PNG


def test_a_bad_image_in_a_later_turn_drops_its_row(cli, jsonl, wrapper_of, model_folder, tmp_path):
    (tmp_path / "cut.png").write_bytes(PNG[:-60])
    opening = [message("Hello"), message("Hi", role="assistant")]
    rows = [{"messages": [*opening, message({"path": name})]} for name in ("cut.png", "pictures/0.png")]
    path = jsonl([*rows, {"prompt": "Why?"}])
    for target, kept, words in ((wrapper_of()[0], 2, "damaged"), (model_folder(), 1, "reads only text")):
        summary = json.loads(cli("inspect", path, "--target", target, "--json").out)
        assert summary["kept"] == kept and words in summary["dropped"][0]["reason"]


def test_a_loop_of_links_costs_only_its_row(jsonl, tmp_path):
    (tmp_path / "loop.png").symlink_to("loop.png")
    assert "not a file" in str(outcomes(jsonl([{"request": user({"type": "image", "path": "loop.png"})}]))[0])
