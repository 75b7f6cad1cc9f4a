"""A second `generate` imports nothing slow that it does not run."""

import json
import os
import subprocess
import sys

from helpers.doubles import saved_head

HEAVY = {"torch._dynamo", "torch.distributed.tensor", "sympy", "triton", "accelerate", "peft", "datasets", "pandas"}
HEAVY |= {"pyarrow", "matplotlib", "fastapi", "transformers.modeling_utils"}
GENERATE = """
import json, sys
from drafthead.cli.main import main
from drafthead.runtime import hashing
hashing._SETTLED_SECONDS = -1
try:
    main(sys.argv[1:])
finally:
    print(json.dumps(list(sys.modules)))
    from transformers.utils import type_validators
    type_validators.activation_fn_key("silu")  # the table that it was handed leads to the real one
    assert "silu" in type_validators.ACT2FN and "no such" not in type_validators.ACT2FN
"""


def test_a_second_generate_imports_no_heavy_module_and_writes_the_same(target, model_folder, tmp_path):
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "DRAFTHEAD_KERNELS": "0"}  # they would compile anew
    command = [sys.executable, "-c", GENERATE, "generate", "--target", model_folder(), "--prompt", "the cat"]
    command += ["--drafter", saved_head(target, tmp_path / "head")]

    def start():
        flags = ["--json", "--max-new-tokens", "8", "--device", "cpu"]
        done = subprocess.run([*command, *flags], env=variables, capture_output=True, text=True)
        assert done.returncode == 0 and not done.stderr, done.stderr
        reply, modules = map(json.loads, done.stdout.splitlines())
        return reply["token_ids"], HEAVY.intersection(modules)

    (first, imported_first), (second, imported_second) = start(), start()
    assert "transformers.modeling_utils" in imported_first and not imported_second
    assert first == second
