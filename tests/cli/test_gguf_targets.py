"""The commands on a GGUF target: from a file, from a stand-in for the Hub, and from a folder in Ollama's layout."""

import hashlib
import json
import shlex
import shutil

import pytest
from gguf import GGMLQuantizationType as Kind
from helpers.common import EVAL_ROWS, TINY_BUDGET
from helpers.doubles import saved_head
from helpers.gguf_files import Converted
from helpers.hub_stand_in import OWNER, Repository
from huggingface_hub import ModelCard, constants

from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

COMMIT, REPO = "a" * 40, f"{OWNER}/tiny-GGUF"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Converted(tmp_path_factory.mktemp("original"), kinds=(Kind.Q4_0, Kind.Q8_0))


@pytest.fixture
def file(source, tmp_path):
    return source.write(tmp_path / "tiny-Q4_0.gguf", {"general.license": "mit"})


@pytest.fixture
def generate(cli):
    def call(*options):
        outcome = cli("generate", "--prompt", "the cat", "--max-new-tokens", 8, "--device", "cpu", "--json", *options)
        assert outcome.status == 0, outcome
        return json.loads(outcome.out)["token_ids"], outcome.err

    return call


def head_for(target, folder, name="eagle3"):
    folder.mkdir()
    return saved_head(load_target(ModelInfo(str(target)), device="cpu"), folder, name)


def command_of(outcome):
    assert outcome.status == 0, outcome
    return shlex.split(outcome.out.partition("Serve it with:\n")[2].splitlines()[0])


@pytest.mark.parametrize("is_earlier", [False, True])
def test_the_originals_head_loads_silently_and_anothers_is_caught(source, file, generate, tmp_path, is_earlier):
    head = head_for(source.folder, tmp_path / "head")
    if is_earlier:
        config = json.loads((head / "config.json").read_text())
        del config["drafthead"]["target_norms"]
        (head / "config.json").write_text(json.dumps(config))
    tokens, said = generate("--target", file, "--drafter", head)
    assert tokens == generate("--target", file)[0] and "Warning" not in said
    other = Converted(tmp_path / "other", seed=1).write(tmp_path / "other.gguf")
    assert "has other weights" in generate("--target", other, "--drafter", head)[1]


@pytest.mark.parametrize("name", ["qwen2", "qwen35"])
def test_a_checkpoint_and_its_files_share_the_hash_of_their_norms(tmp_path, name):
    source = Converted(tmp_path / "original", name)
    assert ModelInfo(str(source.write(tmp_path / "a.gguf"))).norms_hash == ModelInfo(str(source.folder)).norms_hash
    assert ModelInfo(str(source.folder)).norms_hash


def test_a_run_trains_on_the_file_and_its_head_names_it(cli, source, file, generate, tmp_path, no_plots, hub):
    head, out = tmp_path / "run/head", tmp_path / "export"
    outcome = cli("run", "eagle3", f"target={file}", f"output={head.parent}", *TINY_BUDGET)
    assert outcome.status == 0 and "float32 on cpu" in outcome.out, outcome
    assert generate("--drafter", head)[0] == generate("--target", file)[0]
    assert "Warning" not in generate("--drafter", head, "--target", source.folder)[1]
    serving = json.loads((head.parent / "eval/report.json").read_text())["serving"]
    assert list(serving) == ["llama.cpp"] and "-m tiny-Q4_0.gguf " in serving["llama.cpp"]
    assert command_of(cli("export", head, "--format", "llamacpp", "--out", out))[:3] == [
        "llama-server",
        "-m",
        str(file),
    ]
    assert "ORIGINAL_MODEL" in command_of(cli("export", head, "--format", "vllm", "--out", tmp_path / "vllm"))

    assert cli("publish", head, f"{OWNER}/head").status == 0
    published = hub.repositories[f"{OWNER}/head"].files
    card = ModelCard(published["README.md"].decode())
    assert card.data.license == "mit" and "llama-server -m tiny-Q4_0.gguf " in card.text
    assert not any(str(tmp_path).encode() in content for content in published.values())
    moved = shutil.copytree(head, tmp_path / "elsewhere/head")
    assert command_of(cli("export", moved, "--format", "llamacpp", "--out", out, "--target", file))[2] == str(file)


def test_eval_tune_inspect_and_a_file_as_the_draft_model(cli, file, source, generate, jsonl, tmp_path, no_plots):
    rows = jsonl(EVAL_ROWS[:2])
    decoding = ["--target", file, "--data", rows, "--max-new-tokens", 8, "--device", "cpu"]
    for command in (
        ["inspect", rows, "--target", file],
        ["eval", *decoding, "--drafter", file, "--out", tmp_path / "eval"],
        ["tune", *decoding, "--drafter", "ngram", "--out", tmp_path / "tune"],
    ):
        assert (outcome := cli(*command)).status == 0, outcome
    report = json.loads((tmp_path / "eval/report.json").read_text())
    assert report["settings"]["target"]["name"] == file.name and report["overall"]["acceptance_length"] > 1.2
    assert generate("--target", file, "--drafter", source.folder)[0] == generate("--target", file)[0]


def test_a_plan_counts_blocks_on_a_cpu_and_float32_on_a_gpu(cli, file):
    plan = ["run", "eagle3", f"target={file}", "--plan"]
    assert "bits" in cli(*plan, "device=cpu").out
    assert "parameters in float32" in cli(*plan, "distributed.planned_gpus=1").out
    cli(*plan, "data.engine=vllm").refused("GGUF", "original checkpoint")
    cli(*plan, "device=cpu", "dtype=bfloat16").refused("round its weights")


def test_a_quantization_on_the_hub(cli, source, file, generate, hub, tmp_path, monkeypatch):
    (folder := tmp_path / "parts").mkdir()
    source.write(folder / "tiny-Q8_0.gguf", parts=2)
    files = {f"Q8_0/{part.name}": part.read_bytes() for part in folder.iterdir()} | {file.name: file.read_bytes()}
    files |= dict.fromkeys(
        ("mmproj-Q8_0.gguf", "tiny-Q4_0_4_4.gguf", "tiny-IQ4_0.gguf", "a-F16.gguf", "b-F16.gguf"), b""
    )
    hub.repositories[REPO] = Repository(False, {COMMIT: files})
    expected = generate("--target", file)[0]
    for name in (f"{REPO}:q4_0", f"{REPO}:Q8_0", f"{REPO}:{file.name}@{COMMIT}"):
        assert generate("--target", name)[0] == expected
    assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 3
    for name, words in ((":Q2_K", "no files for Q2_K"), (":F16", "a-F16.gguf, b-F16.gguf"), ("", "OWNER/NAME:QUANT")):
        cli("generate", "--target", REPO + name, "--prompt", "a").refused(words)
    cli("generate", "--target", f"{OWNER}/absent:Q8_0", "--prompt", "a").refused("Check the spelling")

    head = head_for(f"{REPO}:Q8_0", tmp_path / "head", "dflash")
    assert cli("publish", head, f"{OWNER}/head").status == 0
    card = ModelCard(hub.repositories[f"{OWNER}/head"].files["README.md"].decode())
    assert card.data.base_model == REPO and f"llama-server -hf {REPO}:Q8_0 " in card.text
    assert generate("--drafter", f"{OWNER}/head")[0] == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generate("--drafter", head)[0] == generate("--target", f"{REPO}:Q4_0")[0] == expected


@pytest.fixture
def pull(tmp_path, monkeypatch):
    """Put a model into a folder as `ollama pull` does."""
    monkeypatch.setenv("OLLAMA_MODELS", str(folder := tmp_path / "ollama"))
    (folder / "blobs").mkdir(parents=True)

    def put(name, **layers):
        listed = []
        for kind, content in layers.items():
            (folder / "blobs" / f"sha256-{(digest := hashlib.sha256(content).hexdigest())}").write_bytes(content)
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (manifest := folder / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
        return manifest

    return put


def test_a_model_that_ollama_has_on_disk(cli, file, generate, pull, hub, tmp_path):
    library, weights, expected = "registry.ollama.ai/library", file.read_bytes(), generate("--target", file)[0]
    pull(f"{library}/tiny/latest", model=weights, template=b"{{ .Prompt }}")
    pull("hf.co/Someone/tiny-GGUF/Q4_0", model=weights)
    for name in ("ollama:tiny", "tiny:latest", "hf.co/someone/tiny-GGUF:q4_0"):
        tokens, said = generate("--target", name)
        assert tokens == expected and "Warning" not in said
    pull(f"{library}/tiny/pirate", model=weights, system=b"Talk like a pirate.")
    assert "SYSTEM" in generate("--target", "tiny:pirate")[1]

    pull(f"{library}/tiny/lora", model=weights, adapter=b"")
    pull(f"{library}/tiny/cloud")
    pull(f"{library}/tiny/bad").write_text('{"layers": [{"digest": "../../a.gguf"}]}')
    for tag, words in {"lora": "ADAPTER", "cloud": "no GGUF", "bad": "damaged", "9b": "ollama pull tiny:9b"}.items():
        cli("generate", "--target", f"tiny:{tag}", "--prompt", "a").refused(words)

    head, out = head_for("ollama:tiny", tmp_path / "head", "dflash"), tmp_path / "export"
    assert cli("export", head, "--format", "ollama", "--out", out, "--target", "ollama:tiny").status == 0
    assert (out / "Modelfile").read_text().startswith("FROM tiny:latest\n")
    assert not hub.requests
