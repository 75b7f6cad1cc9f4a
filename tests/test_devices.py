"""The same checks on every device that this machine has."""

import json
from itertools import product

import pytest
import torch

import drafthead

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["eagle3", "dflash"])
def test_a_run_trains_and_decodes_unchanged(family, device, run, tmp_path):
    assert (
        run(f"device={device}", "train.max_steps=4", "eval.temperature=0.7", "eval.batch_size=2", recipe=family).status
        == 0
    )
    report = json.loads((tmp_path / "run" / "eval" / "report.json").read_text())
    assert (report["environment"]["device"], report["overall"]["differing_replies"]) == (device, 0)


@pytest.mark.filterwarnings("ignore:A step of the draft model")
@pytest.mark.parametrize(("device", "draft_device"), list(product(DEVICES, repeat=2)))
def test_a_seed_gives_the_cpus_tokens_wherever_target_and_draft_model_run(device, draft_device, model_folder):
    folder, options = model_folder(), {"temperature": 0.8, "top_p": 0.9, "seed": 1, "max_new_tokens": 20}
    decoder = drafthead.load(folder, [folder, "lookahead"], device=device, draft_device=draft_device)
    reply, plain = decoder.generate("Hi", **options), drafthead.load(folder, device="cpu").generate("Hi", **options)
    assert reply.token_ids == plain.token_ids and reply.rounds < plain.rounds
