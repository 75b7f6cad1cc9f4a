"""Through the real huggingface_hub client, against a stand-in on loopback."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
import yaml
from helpers.doubles import saved_head
from helpers.hub_stand_in import OWNER, TOKEN, Repository
from helpers.layouts import LLAMA, eagle_shapes, random_tensors, write
from helpers.tiny import reference_reply, stock_model
from huggingface_hub import ModelCard

import drafthead
from drafthead.data.sources.spec import Source
from drafthead.formats.servable import serving_commands
from drafthead.formats.stored import open_stored
from drafthead.inference.server.http_server import HttpServer
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.pipeline.recipe import load_recipe
from drafthead.publishing.privacy import shared_recipe

REPO = f"{OWNER}/head"
FILES = {"README.md", "acceptance.png", "config.json", "model.safetensors", "recipe.yaml", "report.json"}


@pytest.fixture
def bare_head(finished_run, tmp_path):
    """With no report beside it, and so no plot to draw."""
    return shutil.copytree(finished_run / "head", tmp_path / "bare" / "head")


@pytest.fixture
def decode(cli, model_folder):
    def call(drafter):
        outcome = cli(
            *("generate", "--target", model_folder(), "--drafter", drafter, "--prompt", "Hi"),
            *("--json", "--nodes", 8, "--max-new-tokens", 24, "--device", "cpu"),
        )
        assert outcome.status == 0, outcome
        return [json.loads(outcome.out)[key] for key in ("token_ids", "rounds")]

    return call


def test_one_private_commit_holds_all_and_decodes_the_same_and_twice_is_safe(hub, cli, finished_run, decode, tmp_path):
    assert "(private)" in cli("publish", finished_run / "head", REPO, "--license", "mit").out
    published = hub.repositories[REPO]
    assert published.private and len(published.commits) == 1 and published.files.keys() == FILES
    assert decode(REPO) == decode(finished_run)

    card, report = ModelCard(published.files["README.md"].decode()), json.loads(published.files["report.json"])
    assert card.data.license == "mit" and {"eagle3", "vllm"} <= set(card.data.tags) and card.data.base_model is None
    results = {r.dataset_name: r.metric_value for r in card.data.eval_results if r.metric_type == "acceptance_length"}
    assert results == {name: round(row["acceptance_length"], 3) for name, row in report["workloads"].items()}
    for words in (
        "(acceptance.png)",
        "greedy",
        "600 reply tokens",
        f'"model": "{REPO}"',
        "llama-server",
        "trtllm-serve",
    ):
        assert words in card.text
    (tmp_path / "recipe.yaml").write_bytes(published.files["recipe.yaml"])
    assert load_recipe(str(tmp_path / "recipe.yaml")).data.token_budget == 600
    assert "launch" not in yaml.safe_load(published.files["recipe.yaml"])

    assert "keeps its visibility" in cli("publish", finished_run, REPO, "--license", "mit", "--public").out
    assert published.private and len(published.commits) == 1


def test_another_format_replaces_the_files_and_a_revision_finds_the_old_ones(hub, cli, bare_head, decode, model_folder):
    assert cli("publish", bare_head, REPO, "--public").status == 0
    published = hub.repositories[REPO]
    first = published.at()[0]
    hub.faults = [("/commit/", "drop after")]
    assert cli("publish", bare_head, REPO, "--format", "llamacpp", "--target", model_folder(), "--public").status == 0
    assert not published.private and len(published.commits) == 2
    assert published.files.keys() == {"README.md", "config.json", "head.gguf", "recipe.yaml"}
    assert decode(REPO) == decode(f"{REPO}@{first}") == decode(bare_head)
    cli("export", f"{REPO}@nowhere", "--format", "vllm", "--out", bare_head / "out").refused("no revision nowhere")


def test_tgi_gets_the_tokenizer_of_a_target_on_the_hub_but_never_a_local_ones(hub, cli, target, model_folder, tmp_path):
    start = ("publish", saved_head(target, tmp_path / "medusa", "medusa"), REPO, "--format", "tgi", "--target")
    assert cli(*start, model_folder()).status == 0
    files = hub.repositories[REPO].files
    assert not any("tokenizer" in name for name in files) and b"--format tgi" in files["README.md"]
    on_hub = {path.name: path.read_bytes() for path in model_folder().iterdir()}
    hub.repositories["they/model"] = Repository(False, {"a" * 40: on_hub})
    assert cli(*start, "they/model").status == 0
    files = hub.repositories[REPO].files
    assert "chat_template" in json.loads(files["tokenizer_config.json"])
    assert f"download-weights they/model && text-generation-launcher --model-id {REPO}".encode() in files["README.md"]
    # The head records no revision of a target that it only knew as a local copy, so an export must be told.
    assert b"--out head-vllm --target they/model" in files["README.md"]


def test_a_report_names_a_target_as_an_engine_takes_it(hub, model_folder, tmp_path):
    on_hub = {path.name: path.read_bytes() for path in model_folder().iterdir()}
    hub.repositories["they/model"] = Repository(False, {"a" * 40: on_hub})
    target = load_target(ModelInfo(f"they/model@{'a' * 40}"), "float32", "cpu")
    script = serving_commands(open_stored(str(saved_head(target, tmp_path / "head"))), 3, target.model_info)["vLLM"]
    assert script.startswith("drafthead export HEAD --format vllm --out head-vllm --chain 3\nvllm serve they/model --")


def test_an_imported_head_and_its_target_are_found_on_the_hub(hub, cli, decode, model_folder, tmp_path):
    theirs = write(tmp_path / "theirs", LLAMA, random_tensors(eagle_shapes(LLAMA)), "pytorch_model.bin")
    for name, folder in (("they/eagle", theirs), ("they/model", model_folder())):
        hub.repositories[name] = Repository(
            False, {"a" * 40: {path.name: path.read_bytes() for path in folder.iterdir()}}
        )
    assert decode("they/eagle") == decode(theirs)
    assert cli("publish", "they/eagle", REPO, "--target", "they/model", "--format", "sglang").status == 0
    card = ModelCard(hub.repositories[REPO].files["README.md"].decode())
    assert card.data.base_model == "they/model" and "--model-path they/model" in card.text
    assert decode(REPO) == decode(theirs)


@pytest.mark.parametrize("revision", ["", "@" + "a" * 40], ids=["branch", "commit"])
def test_a_target_comes_whole_from_a_mirror_that_lists_files_only_by_branch(hub, model_folder, revision):
    files = {path.name: path.read_bytes() for path in model_folder().iterdir()}
    hub.repositories["they/model"] = Repository(False, {"a" * 40: files})
    hub.faults = [("/tree/aaaa", 404)] * 100
    model_info = ModelInfo("they/model" + revision)
    assert model_info.weight_files and {path.name: path.read_bytes() for path in model_info.folder.iterdir()} == files


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_commit_needs_no_request_until_a_file_is_missing(is_mirror, hub, model_folder):
    files = {path.name: path.read_bytes() for path in model_folder().iterdir()}
    hub.repositories["they/model"] = Repository(False, {"a" * 40: files})
    hub.faults = [("/tree/aaaa", 404)] * 100 * is_mirror

    def requests_for(name):
        hub.requests.clear()
        assert ModelInfo(name).weight_files[0].read_bytes() == files["model.safetensors"]
        return len(hub.requests)

    pinned = f"they/model@{'a' * 40}"
    assert requests_for(pinned) and not requests_for(pinned)
    ModelInfo(pinned).weight_files[0].resolve().unlink()
    assert requests_for(pinned) and requests_for("they/model") and requests_for("they/model")


def test_a_published_head_finds_its_target_at_the_commit_that_it_was_trained_on(
    hub, cli, bare_head, model_folder, monkeypatch
):
    def commit(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    config = json.loads((bare_head / "config.json").read_text())
    config["drafthead"]["target"] |= {"name": "they/model", "revision": "a" * 40}
    (bare_head / "config.json").write_text(json.dumps(config))
    commits = {"a" * 40: commit(model_folder()), "b" * 40: commit(model_folder("mistral"))}
    hub.repositories |= {
        "they/model": Repository(False, commits),
        REPO: Repository(False, {"c" * 40: commit(bare_head)}),
    }
    reply = drafthead.load(REPO).generate([5, 6, 7], max_new_tokens=8)
    assert reply.token_ids == reference_reply(stock_model(model_folder()), [5, 6, 7], 8)
    monkeypatch.setattr(
        HttpServer, "__init__", lambda _, engine, chat, settings, *others: print(settings.served_model_name)
    )
    monkeypatch.setattr(HttpServer, "run", lambda *_: None)
    assert cli("serve", "--drafter", REPO, "--port", 0, "--cache-gb", 0.01).out == "they/model\n"


def test_a_run_publishes_last_and_nothing_planted_goes_up(hub, run, cli, jsonl, model_folder, tmp_path):
    secret = tmp_path / "PLANTED-folder"
    target = shutil.copytree(model_folder(), secret / "PLANTED-model")
    rows = [{"prompt": f"PLANTED question {number}", "category": "PLANTED-kind"} for number in range(12)]
    prompts = shutil.move(jsonl(rows), secret)
    outcome = run(
        *(f"target={target}", f"output={secret / 'run'}", f"data.sources={prompts}", f"eval.data={prompts}"),
        *("data.template_args.system=PLANTED words", "data.template_args.thinking=false", "eval.stop=PLANTED stop"),
        *("train.max_steps=1", f"publish.repo_id={REPO}"),
    )
    assert outcome.status == 0 and "system hold text" in outcome.out, outcome
    assert hub.repositories[REPO].files.keys() == FILES
    (secret / "run/head/notes.txt").write_text("PLANTED note")
    for engine in ("speculators", "trtllm"):
        assert cli("publish", secret / "run", REPO, "--format", engine).status == 0
    for files in hub.repositories[REPO].commits.values():
        assert json.loads(files["config.json"])["drafthead"]["template_args"] == {"thinking": False}
        for name, content in files.items():
            for planted in ("PLANTED", str(tmp_path.parent), TOKEN, "127.0.0.1"):
                assert planted.encode() not in content, (name, planted)


@pytest.mark.thorough
def test_a_draft_model_is_published_without_its_paths(hub, run, decode, finished_run, model_folder, tmp_path):
    small = shutil.copytree(model_folder("qwen3"), tmp_path / "PLANTED")
    options = (f"head.init={small}", f"data.replies={finished_run}", "train.max_steps=1", "stages=[train,publish]")
    assert run(*options, f"publish.repo_id={REPO}", recipe="draft_model").status == 0
    assert not any(b"PLANTED" in content for content in hub.repositories[REPO].files.values())
    assert decode(REPO) == decode(tmp_path / "run")


def test_a_token_that_got_into_a_head_stops_the_upload(hub, cli, bare_head):
    config = json.loads((bare_head / "config.json").read_text())
    config["drafthead"]["training"]["note"] = TOKEN
    (bare_head / "config.json").write_text(json.dumps(config))
    cli("publish", bare_head, REPO).refused("config.json would hold your Hub token")
    assert not hub.requests


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "README.md", "model.safetensors"])
def test_a_repository_with_the_users_own_files_is_left_alone(name, hub, cli, run, bare_head):
    hub.repositories[REPO] = Repository(True, {"a" * 40: {name: b'{"note": "drafthead"}', ".gitattributes": b""}})
    cli("publish", bare_head, REPO).refused("did not publish", name)
    run(f"publish.repo_id={REPO}").refused("did not publish")
    assert len(hub.repositories[REPO].commits) == 1


def test_files_that_the_user_added_or_edited_on_the_hub_stay(hub, cli, bare_head, model_folder):
    assert cli("publish", bare_head, REPO).status == 0
    files = hub.repositories[REPO].files
    files |= (mine := {"tokenizer.json": b"mine", "Modelfile": b"mine", "report.json": b"mine"})
    assert cli("publish", bare_head, REPO, "--format", "llamacpp", "--target", model_folder()).status == 0
    files = hub.repositories[REPO].files
    assert mine.items() <= files.items() and "model.safetensors" not in files
    files["README.md"] += b"A paragraph of my own."
    cli("publish", bare_head, REPO).refused("README.md", "changed")
    assert hub.repositories[REPO].files is files


def test_a_publication_without_a_list_of_its_files_is_replaced_unless_someone_committed_since(hub, cli, bare_head):
    assert cli("publish", bare_head, REPO, "--format", "trtllm").status == 0
    files, ours = hub.repositories[REPO].files, hub.repositories[REPO].last_title
    config = json.loads(files["config.json"])
    del config["drafthead"]["files"]
    files |= {"config.json": json.dumps(config).encode(), "tokenizer.json": b"mine"}
    hub.repositories[REPO].last_title = "Update README.md"
    cli("publish", bare_head, REPO).refused("README.md")
    hub.repositories[REPO].last_title = ours
    assert cli("publish", bare_head, REPO, "--license", "mit").status == 0
    assert b"license: mit" in hub.repositories[REPO].files["README.md"]
    assert "spec.yaml" not in hub.repositories[REPO].files
    assert hub.repositories[REPO].files["tokenizer.json"] == b"mine"


def test_nothing_goes_to_a_public_repository_unasked(hub, cli, run, bare_head):
    hub.repositories[REPO] = Repository(False)
    cli("publish", bare_head, REPO).refused("is public", "--public")
    run(f"publish.repo_id={REPO}").refused("is public", "publish.public")
    hub.faults = [("/auth-check", 404), (f"/api/models/{REPO}", 404)]
    cli("publish", bare_head, REPO).refused("does not say")
    assert not hub.repositories[REPO].commits


def test_a_dry_run_says_who_would_see_the_head(hub, cli, bare_head, monkeypatch):
    def last_line():
        outcome = cli("publish", bare_head, REPO, "--dry-run")
        assert outcome.status == 0
        return outcome.out.splitlines()[-1]

    assert "would be created as private" in last_line()
    hub.repositories[REPO] = Repository(True)
    assert last_line() == f"{REPO} exists and is private."
    hub.repositories[REPO].private = False
    assert "is public. Publishing would be refused" in last_line()
    hub.faults = [("/api/", "drop")]
    assert "does not know" in last_line()
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "does not know" in last_line()
    assert all(request.startswith("GET") for request in hub.requests)


def test_the_values_of_the_workload_column_are_not_published(hub, run, jsonl):
    rows = [{"prompt": f"question {number}", "workload": f"PLANTED-{number % 2}"} for number in range(16)]
    outcome = run(f"data.sources={jsonl(rows)}", "train.max_steps=1", f"publish.repo_id={REPO}")
    files = hub.repositories[REPO].files
    assert "PLANTED" in outcome.out and not any(b"PLANTED" in content for content in files.values())
    assert all(name.startswith("held-out") for name in json.loads(files["report.json"])["workloads"])


def test_the_card_says_what_a_head_started_from_and_whether_training_changed_it(hub, run, cli, finished_run, tmp_path):
    assert cli("publish", finished_run, REPO).status == 0
    settings = [f"data.replies={finished_run}", "stages=train", "train.max_steps=3", "train.warmup_steps=1"]
    assert "weights of step 0" in run(*settings, f"head.init={REPO}", "train.learning_rate=1").out
    card = (tmp_path / "run/head/README.md").read_text()
    assert f"| Started from | {REPO} |" in card and "starting head" in card
    assert "3 steps" not in card and "reply tokens" not in card

    assert run(*settings, f"head.init={finished_run}", "train.replay_prompts=0", f"output={tmp_path / 'b'}").status == 0
    card = (tmp_path / "b/head/README.md").read_text()
    start = json.loads((finished_run / "eval/report.json").read_text())["settings"]["drafter"]["weights"]
    assert f"a local drafter with the hash {start}" in card and "| 3 steps |" in card


def test_a_shared_recipe_reads_a_data_set_in_the_same_way():
    spec = "owner/logs::logged=true::split=test::limit=9::prompt=asked"
    (shared,) = shared_recipe(asdict(load_recipe("eagle3", [f"data.sources={spec}"])), {})["data"]["sources"]
    assert Source.of(shared) == Source.of(spec)


def test_a_dry_run_shows_all_and_sends_nothing(hub, cli, finished_run, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    outcome = cli("publish", finished_run, REPO, "--dry-run")
    assert outcome.status == 0 and not hub.requests
    assert all(f"  {name} (" in outcome.out for name in FILES) and "## Acceptance" in outcome.out
    assert "does not know" in outcome.out.splitlines()[-1]


def test_only_the_heads_own_report_is_published(hub, cli, finished_run, bare_head):
    config = json.loads((bare_head / "config.json").read_text())
    (bare_head / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e-3}))
    cli("publish", bare_head, REPO, "--report", finished_run / "eval").refused("not of this head")


@pytest.mark.parametrize(
    ("token", "repo_id", "words"),
    [
        (None, REPO, "hf auth login"),
        ("hf_expired", REPO, "does not accept the token"),
        (TOKEN, "others/new", "no permission"),
        (TOKEN, "others/public", "no permission"),
        (TOKEN, "no/such name", "OWNER/NAME"),
    ],
)
def test_a_bad_token_or_name_is_refused_also_before_training(
    token, repo_id, words, hub, cli, run, bare_head, monkeypatch, tmp_path
):
    hub.repositories["others/public"] = Repository(False)
    monkeypatch.setenv("HF_TOKEN", token or "")
    cli("publish", bare_head, repo_id).refused(words)
    run(f"publish.repo_id={repo_id}").refused(words)
    assert not any((tmp_path / "run" / stage).exists() for stage in ("prompts", "replies", "head"))


@pytest.mark.parametrize(("fault", "words"), [(429, "rate limit"), (503, "status 503"), ("drop", "connection")])
def test_a_passing_failure_is_tried_again_and_a_lasting_one_is_explained(fault, words, hub, cli, bare_head):
    hub.faults = [("/commit/", fault)] * 3
    outcome = cli("publish", bare_head, REPO)
    assert outcome.status == 1 and words in outcome.err and "Traceback" not in outcome.err
    assert not hub.repositories[REPO].commits
    hub.faults = [(path, fault) for path in ("/create", "/validate-yaml", "/commit/")]
    assert cli("publish", bare_head, REPO).status == 0
    assert not hub.faults and len(hub.repositories[REPO].commits) == 1


def test_publishing_needs_only_the_endpoint_and_the_token_and_not_xet_turned_off(hub, bare_head, tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home")}
    command = [sys.executable, "-m", "drafthead", "publish", bare_head, REPO]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert hub.repositories[REPO].files["model.safetensors"] == (bare_head / "model.safetensors").read_bytes()
