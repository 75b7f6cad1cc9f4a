"""Try a tiny random model of every architecture that the installed transformers generates text with.

Each one is trained on by `drafthead run`, and then decodes with its head. Its tokens must be those of
transformers' `generate`, and the logits that teach the head transformers' too. The table is that of docs/targets.md.

    python benchmarks/architectures.py results.jsonl [ARCHITECTURE ...]

The same command goes on where it stopped. Architectures that are named are tried again.
"""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import os
import re
import signal
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}

import torch
import transformers
from tiny_architectures import END, candidates, registered, save_tokenizer

from drafthead.inference.decoder import Decoder, DecoderPlan
from drafthead.inference.options import TreeOptions
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.packed import PackedBatch
from drafthead.pipeline.recipe import load_recipe
from drafthead.pipeline.run import start_runs
from drafthead.runtime.errors import InputError, RunError, first_line
from drafthead.training.metrics import MetricsLog

TRAINED, FAULTS = ("trees", "chains", "training only"), ("wrong", "traceback")
_PROMPT, _NEW_TOKENS, _CPU_SECONDS = [1, *range(10, 200, 10)], 14, 90
_GENERATE = {"max_new_tokens": _NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
_RUN = ["stages=[replies,train]", "device=cpu", "head.draft_vocab_size=64", "data.feature_cache_gb=0"]
_RUN += ["data.token_budget=8", "data.max_new_tokens=4", "data.held_out=1", "data.shard_size=2"]
_RUN += ["train.max_steps=1", "train.replay_prompts=1", "train.batch_tokens=64"]


def build(name: str, folder: Path) -> tuple[list[int], list[torch.Tensor]]:
    """A model is built if transformers can load it from `folder` and generate from token ids alone.

    Returns the tokens that it generated, and their logits from `generate` and from one pass. The two can differ.
    """
    errors = []
    for model in candidates(name):
        try:
            if isinstance(model, Exception):
                raise model
            model.generation_config = transformers.GenerationConfig(eos_token_id=END, bos_token_id=1, pad_token_id=0)
            model.save_pretrained(folder)
            if hasattr(model, "thinker"):  # the part that writes text, in a model that also speaks
                model.thinker.generation_config, model = model.generation_config, model.thinker.eval()
            else:
                model = registered()[name][0].from_pretrained(folder, dtype=torch.float32)
            ids = torch.tensor([_PROMPT])
            output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **_GENERATE)
            save_tokenizer(folder)
            logits = [torch.cat(output.logits)]
            with contextlib.suppress(Exception), torch.no_grad():  # some models have no forward for text alone
                logits.append(model(input_ids=output.sequences, use_cache=False).logits[0, len(_PROMPT) - 1 : -1])
            return output.sequences[0, len(_PROMPT) :].tolist(), logits
        except Exception as error:
            errors.append(error)
    raise ExceptionGroup(first_line(errors[0]), errors)


def train(folder: Path) -> Path:
    (prompts := folder.parent / "prompts.jsonl").write_text("".join(f'{{"prompt": "Why {n}?"}}\n' for n in range(3)))
    overrides = [f"target={folder}", f"output={folder.parent / 'run'}", f"data.sources=[{prompts}]", *_RUN]
    with start_runs(load_recipe("eagle3", overrides)) as runs:
        for run in runs:
            run.execute()
    return folder.parent / "run" / "head"


def check(folder: Path, expected: list[int], logits: list[torch.Tensor], trains: bool) -> tuple[str, str]:
    drafters = [str(train(folder)), "suffix"] if trains else ["ngram", "suffix"]
    model_info = ModelInfo(str(folder))
    plan = DecoderPlan(model_info, drafters, TreeOptions(nodes=6, depth=3))
    decoder = Decoder(plan, target := load_target(model_info, "float32", "cpu"))
    # The first time nearly all drafts are rejected. The second time `suffix` knows the reply, and most are accepted.
    for _ in range(2):
        if decoder.generate(_PROMPT, max_new_tokens=_NEW_TOKENS).token_ids != expected:
            return "wrong", "its tokens are not those of generate"
    text = torch.tensor(_PROMPT + expected)
    features = target.features(PackedBatch.of([(text, text >= 0)], len(text), target.device), [target.last_layer])
    taught = target.output(features[target.last_layer][len(_PROMPT) - 1 : -1])
    if not any(torch.allclose(taught.softmax(-1)[:, : each.shape[1]], each.softmax(-1), atol=1e-3) for each in logits):
        return "wrong", "the logits that teach the head are not the model's"
    if model_info.cache_obstacle:
        return "training only", f"it {model_info.cache_obstacle}"
    if target.chains_only:
        return "chains", f"it {model_info.tree_obstacle}"
    return "trees", f"on the {target.backend} backend"


def attempt(name: str, trains: bool) -> dict[str, Any]:
    """It runs in a process of its own, so that no architecture can leave anything behind for the next."""
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    started, result, details = time.process_time(), "not built", ""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(scratch) / "model"
        try:
            expected, logits = build(name, folder)
            result = "traceback"
            result, reason = check(folder, expected, logits, trains)
        except (Exception, KeyboardInterrupt) as error:
            result = "refused" if isinstance(error, InputError | RunError) else result
            reason, details = first_line(error).replace(str(folder), "it"), traceback.format_exc()
    return {"name": name, "result": result, "reason": reason, "seconds": time.process_time() - started, "log": details}


def table(rows: list[dict[str, Any]]) -> str:
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["name"]):
        reason = re.sub(r"^The target |^.*?it: | \(.*|\. .*|, such as .*", "", row["reason"])
        reason = re.sub(r"off by \S+", "off", reason)
        groups[row["result"], "" if row["result"] == "not built" else reason].append(row["name"])
    order = (*TRAINED, "refused", *FAULTS, "not built")
    lines = ["| Result | Why | Count | Architectures |", "|---|---|--:|---|"]
    for (result, reason), names in sorted(groups.items(), key=lambda each: (order.index(each[0][0]), -len(each[1]))):
        lines.append(f"| {result} | {reason} | {len(names)} | {', '.join(names)} |")
    built, trained, wrong, tracebacks = (
        sum(row["result"] in results for row in rows) for results in (order[:-1], TRAINED, ["wrong"], ["traceback"])
    )
    summary = (
        f"Of {len(rows)} architectures in transformers {transformers.__version__}, {built} were built. {trained} of "
        f"those ({trained / max(built, 1):.1%}) train a head, {wrong} are wrong and {tracebacks} end in a traceback."
    )
    return "\n".join([summary, "", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSONL file, which is appended to")
    parser.add_argument("architectures", nargs="*")
    parser.add_argument("--no-training", action="store_true", help="only decode, which is faster")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    MetricsLog.plot = lambda _: None  # drawing a run's curves would take longer than the run

    lines = options.results.read_text().splitlines() if options.results.exists() else []
    rows = {row["name"]: row for row in map(json.loads, lines)}
    pending = options.architectures or sorted(registered().keys() - rows.keys())
    if pending:
        attempt("llama", not options.no_training)  # the forks then find the imports and the kernels loaded
        signal.setitimer(signal.ITIMER_PROF, 0)
        gc.freeze()  # or each collection in a fork would copy the memory of all the imports
    for name in pending:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            rows[name] = row = pool.apply(attempt, (name, not options.no_training))
        with options.results.open("a") as file:
            print(json.dumps(row), file=file)
    print(table(list(rows.values())))
    raise SystemExit(any(row["result"] in FAULTS for row in rows.values()))


if __name__ == "__main__":
    main()
