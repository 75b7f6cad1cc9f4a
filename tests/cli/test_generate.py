import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers.tiny import CHAT_TEMPLATE, END, VOCAB, make_tokenizer, reference_reply, save_model, stock_model
from hypothesis import given
from hypothesis import strategies as st

import drafthead
from drafthead.chat.chat import Chat
from drafthead.inference.detokenizer import Detokenizer

CHAT = Chat(make_tokenizer(), frozenset({END}), {})


def pieces(tokens):
    stream = Detokenizer(CHAT)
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
    options = ["--drafter", finished_run / "head", "--nodes", 16, "--max-new-tokens", 20]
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
        (["--temperature", "1e39"], "temperature"),
        (["--top-p", 0], "top-p"),
        (["--min-p", 2], "min-p"),
        (["--repetition-penalty", 0], "repetition-penalty"),
        (["--stop", ""], "stop string"),
        (["--rule", "typical"], "rejection"),
        (["--rule", "rejection", "--nodes", 8], "chain"),
        (["--drafter", "ngram", "--draft-device", "cpu"], "draft model"),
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


@given(st.text("abé日 ", max_size=30), st.lists(st.text("abé日", min_size=1, max_size=3), min_size=1, max_size=2))
def test_a_stream_ends_before_the_first_stop_string_to_be_completed(text, stops):
    stream, shown, tokens = Detokenizer(CHAT, stops), "", []
    for token in CHAT.tokenizer.encode(text):
        if not stream.stopped:
            shown, tokens = shown + stream.add(token), [*tokens, token]
    read = CHAT.decode_text(tokens)
    assert stream.stopped == any(stop in text for stop in stops)
    assert shown + stream.flush() == read[: min((read.index(stop) for stop in stops if stop in read), default=None)]


def test_a_stop_string_inside_an_accepted_run_ends_the_reply_as_in_plain_decoding(model_folder):
    plain, options = drafthead.load(model_folder()), {"temperature": 1.0, "seed": 2, "max_new_tokens": 40}
    with pytest.warns(UserWarning, match="costs"):
        drafted = drafthead.load(model_folder(), model_folder(), chain=6)  # the target drafts for itself
    text = plain.generate("Hello", **options).text
    stops = [text[at : at + 2] for at in range(len(text) - 1) if text[at : at + 2].isascii()]
    for stop in stops:
        expected, reply = (decoder.generate("Hello", stop=stop, **options) for decoder in (plain, drafted))
        assert (reply.text, reply.finish_reason) == (text.partition(stop)[0], "stop")
        assert reply.token_ids == expected.token_ids
    assert len(stops) > 3 and reply.acceptance_length > 3


def test_repeated_drafters_merge_and_the_rejection_rule_is_greedy_at_temperature_zero(generate, finished_run):
    head = ["--drafter", finished_run / "head"]
    variants = [
        [],
        [*head, "--drafter", "suffix", "--drafter", "lookahead", "--nodes", 16],
        [*head, "--rule", "rejection"],
    ]
    replies = [json.loads(generate(*options, "--max-new-tokens", 30, "--json").out) for options in variants]
    assert replies[0]["token_ids"] == replies[1]["token_ids"] == replies[2]["token_ids"]
    assert replies[1]["rounds"] < replies[0]["rounds"]


def test_a_stop_string_counts_even_if_its_token_ends_in_half_a_character():
    stream = Detokenizer(CHAT, ["a"])
    stray = CHAT.tokenizer.encode("é", add_special_tokens=False)[0]
    stream._pending = CHAT.tokenizer.encode("ba", add_special_tokens=False)  # as if one token held all three bytes
    assert stream.add(stray) == "b" and stream.stopped
