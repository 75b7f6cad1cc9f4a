"""The promise, on the default target: in float32 the output is unchanged."""

import pytest
from helpers.common import DEFAULT_TARGET, thorough
from helpers.tiny import reference_reply, stock_model

from drafthead.cli.main import main
from drafthead.inference.decoder import Decoder, DecoderPlan
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

pytestmark = pytest.mark.real_model

PROMPTS = ["Repeat this sentence three times: the tide is high.", "What is 7 plus 5? Answer with one word."]
TOKENS = 32


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    output = tmp_path_factory.mktemp("real")
    data = output / "prompts.jsonl"
    data.write_text("".join(f'{{"turns": ["{prompt}"]}}\n' for prompt in [*PROMPTS, "Hello!"]))
    with pytest.raises(SystemExit) as ending:  # a head fitted to these very prompts, so that drafts are accepted
        settings = [f"data.sources={data}", f"data.max_new_tokens={TOKENS}", "data.temperatures=[0]", "dtype=float32"]
        training = ["train.epochs=15", "train.warmup_steps=2", "train.batch_tokens=64", "head.draft_vocab_size=512"]
        main(["run", "eagle3", f"output={output}", "stages=[replies,train]", *settings, *training])
    assert not ending.value.code
    target = load_target(ModelInfo(DEFAULT_TARGET), "float32")
    assert target.backend == "fused"
    names = {kind: [kind] for kind in ("none", "ngram", "suffix", "lookahead")}
    names |= {"eagle3": [str(output / "head")], "merged": [str(output / "head"), "suffix"]}
    return {kind: Decoder(DecoderPlan(target.model_info, name), target) for kind, name in names.items()}


def test_greedy_tokens_equal_those_of_transformers_with_each_drafter(decoders):
    model, tokenizer = stock_model(DEFAULT_TARGET), ModelInfo(DEFAULT_TARGET).tokenizer
    saved_passes = dict.fromkeys(decoders, 0)
    for prompt in PROMPTS:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        expected = reference_reply(model, ids["input_ids"], TOKENS)
        for kind, decoder in decoders.items():
            reply = decoder.generate(prompt, max_new_tokens=TOKENS)
            assert reply.token_ids == expected, kind
            saved_passes[kind] += len(expected) - 1 - reply.rounds
    assert saved_passes.pop("none") == 0 and all(saved_passes.values()), saved_passes


@pytest.mark.parametrize("sampling", [{"temperature": 0.7}, thorough({"temperature": 1.5, "top_k": 40, "top_p": 0.9})])
def test_seeded_tokens_equal_plain_decoding_with_each_drafter(sampling, decoders):
    replies = [decoder.generate(PROMPTS[0], max_new_tokens=TOKENS, seed=7, **sampling) for decoder in decoders.values()]
    assert len({tuple(reply.token_ids) for reply in replies}) == 1
