"""Settings and marks that tests of every package use."""

import pytest

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_BUDGET = ["data.token_budget=600", "data.max_new_tokens=24", "data.shard_size=8", "train.batch_tokens=128"]
TINY_BUDGET += ["head.draft_vocab_size=200", "train.loss_tokens=150", "train.learning_rate=0.003"]
TINY_BUDGET += ["eval.max_new_tokens=12", "eval.limit=2", "device=cpu"]
EVAL_ROWS = [{"turns": [f"the cat sat on the mat {n} " * 3, "And the dog?"], "category": "ab"[n % 2]} for n in range(5)]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def by_default(cases, *kept):
    """The other cases are left to the thorough run."""
    return [case if case in kept else thorough(case) for case in cases]


def weights(run_folder):
    return (run_folder / "head" / "model.safetensors").read_bytes()


def zero_second_half(path):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[: (start + len(content)) // 2].ljust(len(content), b"\0"))
