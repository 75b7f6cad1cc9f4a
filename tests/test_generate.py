import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHAT_TEMPLATE, END, VOCAB, make_tokenizer, reference_reply, save_model, stock_model

import drafthead
from drafthead.inference.streaming import TextStream
from drafthead.model.chat import Chat

CHAT = Chat(make_tokenizer(), frozenset({END}), {})


def pieces(tokens):
    stream = TextStream(CHAT)
    return [*map(stream.add, tokens), stream.flush()]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd<")))
def test_streaming_never_splits_a_character(text):
    streamed = pieces(CHAT.tokenizer.encode(f"{text} naïve 日本 🙂"))
    assert "".join(streamed) == f"{text} naïve 日本 🙂"


@given(st.lists(st.integers(0, VOCAB - 1)))
def test_any_tokens_stream_to_their_whole_text(tokens):
    assert "".join(pieces(tokens)) == CHAT.tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture
def generate(cli, model_folder):
    return lambda *options: cli(
        "generate", "--target", model_folder(), "--prompt", "Hello", "--device", "cpu", *options
    )


def test_generate_streams_the_text_that_json_reports(generate, model_folder, finished_run):
    options = ["--drafter", finished_run / "head", "--max-new-tokens", 20]
    reply = json.loads(generate(*options, "--json").out)
    prompt = CHAT.tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    assert reply["token_ids"] == reference_reply(stock_model(model_folder()), prompt["input_ids"], 20)
    assert reply["finish_reason"] == "length" and 0 < reply["rounds"] < 20 and reply["seconds"] > 0
    assert generate(*options).out == reply["text"] + "\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--prompt", "x" * 300], "context"),
        (["--prompt", ""], "empty"),
        (["--target", "./no/such/folder"], "not a folder"),
        (["--drafter", "ngrams"], "Did you mean ngram"),
        (["--drafter", "./no/head"], "not a folder"),
        (["--chain", 3, "--nodes", 8], "chain"),
        (["--nodes", 10**6], "nodes"),
        (["--temperature", "nan"], "temperature"),
        (["--top-p", 0], "top-p"),
        (["--max-new-tokens", 0], "max-new-tokens"),
        (["--dtype", "fp8"], "dtype"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--template-args", "[1]"], "--template-args"),
    ],
)
def test_bad_options_are_refused_by_name(options, words, generate):
    outcome = generate(*options, "--json")
    outcome.refused(words)
    assert not outcome.out


def test_the_api_generates_streams_and_frees_an_abandoned_stream(model_folder):
    decoder, options = drafthead.load(model_folder(), "ngram"), {"temperature": 0.8, "max_new_tokens": 20}
    first = decoder.generate("Hello", **options)
    next(decoder.stream("Something else"))
    stream = decoder.stream([{"role": "user", "content": "Hello"}], **options, seed=first.seed)
    assert "".join(stream) == first.text and stream.reply.token_ids == first.token_ids
    assert decoder.generate("Hello", **options).token_ids != first.token_ids
    with pytest.raises(drafthead.InputError):
        decoder.stream([{"text": "Hello"}])


def test_a_head_brings_its_template_arguments(run, tmp_path):
    folder = save_model(tmp_path / "model")
    make_tokenizer("{{ mood }}" + CHAT_TEMPLATE).save_pretrained(folder)
    assert run(f"target={folder}", "data.template_args.mood=calm", "train.max_steps=1").status == 0

    def tokens(*drafter, **options):
        return drafthead.load(folder, *drafter, **options).generate("Hello", max_new_tokens=8).token_ids

    assert tokens(tmp_path / "run" / "head") == tokens(template_args={"mood": "calm"}) != tokens()


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("name", "words"), [("owner/gated", "Accept its terms"), ("owner/unknown", "spelling")])
def test_an_unknown_or_gated_model_gets_one_message_and_status_2(name, words, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        stand_in = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_TOKEN": "hf_key",
        }
        environment = os.environ | stand_in | {"HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-m", "drafthead", "run", "eagle3", f"target={name}"]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        hub.shutdown()
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2 and name in message and words in message and "hf_key" not in message + done.stdout


def test_code_in_a_models_folder_is_never_run(cli, tmp_path):
    config = {"model_type": "home-made", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    cli("generate", "--target", tmp_path, "--prompt", "Hello").refused("never runs")
    assert not (tmp_path / "ran").exists()
