"""A tiny head whose drafts are often right, for checks that see only the accepted ones."""

import json

from helpers.tiny import save_decisive_model

PROMPTS = [{"turns": [text]} for text in ("What is the sum?", "the dog ran to the river")]
TOKENS = 40


def taught_head(run, jsonl, folder, family="eagle3", *settings):
    """`run` and `jsonl` are the fixtures. The model has attention heads of a size that vLLM's CPU build takes."""
    model = save_decisive_model(folder / "model", hidden_size=128, head_dim=32, num_hidden_layers=6)
    data = [f"target={model}", f"data.sources={jsonl(PROMPTS[:1])}", "data.temperatures=[0]"]
    training = [f"data.max_new_tokens={TOKENS}", "train.epochs=60", "train.learning_rate=0.01", "dtype=float32"]
    outcome = run(*data, *training, *settings, "head.draft_vocab_size=200", "stages=[replies,train]", recipe=family)
    assert outcome.status == 0, outcome
    return folder / "run" / "head"


def shift_middle_tap(export):
    """Make an EAGLE-3 export read the state of one layer earlier."""
    config = json.loads((export / "config.json").read_text())
    for holder in (config, config["eagle_config"]):
        holder["eagle_aux_hidden_state_layer_ids"][1] -= 1
    (export / "config.json").write_text(json.dumps(config))
