"""Run in the environment of speculators: its draft logits for our exports, and for heads that it writes itself.

Takes a JSON object with `target`, `tokens`, `root`, the folders to `load`, and those to `make` by algorithm.
"""

import json
import sys
from functools import partial

import torch
from speculators import SpeculatorModel
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config


def make(name, folder, target):
    """As its trainer starts a head, with weights large enough to matter. `name` may end in the layers' windows."""
    algorithm, *windows = name.split("-")
    attention = {"layer_types": [f"{kind}_attention" for kind in windows], "sliding_window": 9} if windows else {}
    sizes = {"vocab_size": target.config.vocab_size, "hidden_size": target.config.hidden_size, "intermediate_size": 48}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    layers = (
        LlamaConfig(**sizes, num_hidden_layers=len(windows) or 1, use_sliding_window=bool(windows), **attention)
        if algorithm == "eagle3"
        else Qwen3Config(**sizes, num_hidden_layers=2, use_sliding_window=bool(windows), **attention)
    )
    kept = torch.randperm(sizes["vocab_size"])[:100].sort().values
    reduced = {"t2d": torch.isin(torch.arange(sizes["vocab_size"]), kept), "d2t": kept - torch.arange(100)}
    whole = {"draft_vocab_size": sizes["vocab_size"], "selector_rank": 6, "conv_group_size": 8}
    head = SpeculatorModel.registry[algorithm].from_training_args(
        layers,
        **(whole if algorithm == "dflash2" else {**reduced, "draft_vocab_size": 100}),
        **{"verifier_name_or_path": target.name_or_path, "target_layer_ids": [1, 2, 3]},
        **{"norm_before_residual": True, "ttt_steps": 3, "block_size": 4, "mask_token_id": 7, "markov_rank": 6},
        **dict.fromkeys(("norm_before_fc", "norm_output"), bool(windows)),  # with a window, its trainer's defaults
    )
    for parameter in head.parameters():
        if parameter.requires_grad:
            parameter += 0.15 * torch.randn_like(parameter)
    head.save_pretrained(folder)


def slide_with_each_step(_layer, inputs, options, window):
    """speculators keeps a draft's window where its first step had it. Engines move it on, by one key in each step."""
    mask = options["attention_mask"].clone()
    length, step = mask.shape[-2], mask.shape[-1] // mask.shape[-2] - 1
    if step:
        mask[..., :length].masked_fill_(torch.ones(length, length).tril(step - window).bool(), -torch.inf)
    return inputs, options | {"attention_mask": mask}


def logits(folder, target, tokens, root):
    """For the tokens after `tokens[root]`, given the true ones before each."""
    config = SpeculatorModel.config_class.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).eval()
    ids = torch.tensor([tokens])
    states = target(ids, output_hidden_states=True).hidden_states
    joined, one_document = torch.cat([states[tap] for tap in head.target_layer_ids], -1), torch.zeros_like(ids)
    found = []
    head.lm_head.register_forward_hook(lambda _module, _inputs, output: found.append(output[0]))
    if config.speculators_model_type == "eagle3":
        for index in head.sliding_window_indices:
            slide = partial(slide_with_each_step, window=head.sliding_window)
            head.layers[index].register_forward_pre_hook(slide, with_kwargs=True)
        head(joined, ids.roll(-1), one_document)
        return [step[root - 1].tolist() for step in found]
    hidden, *_ = head._backbone_forward(
        joined, ids, (torch.arange(len(tokens)) == root)[None], states[-1], one_document, max_anchors=1
    )
    block = found[0][0 if config.sample_from_anchor else 1 :]
    previous = ids[0, root : root + len(block)]
    if markov := getattr(head, "markov_head", None):
        block = block + markov.markov_w2(markov.markov_w1(previous))
    if selector := getattr(head, "candidate_selector", None):
        every_token = torch.arange(block.shape[1]).expand_as(block)
        block = selector.score_candidates(block, hidden[0, -len(block) :], previous, every_token)
    return block.tolist()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(job["target"], dtype=torch.float32)
    for name, place in job["make"].items():
        make(name, place, model)
    folders = [*job["load"], *job["make"].values()]
    print(json.dumps({folder: logits(folder, model, job["tokens"], job["root"]) for folder in folders}))
