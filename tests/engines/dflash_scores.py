"""Run in the environment of the authors' dflash package: its scores for our exports, and for heads that it writes.

Takes a JSON object with `target`, `tokens`, `root`, the folders to `load`, and those to `make`, each with its keys for
`dflash_config` and for the top level.
"""

import json
import sys
from pathlib import Path

import torch
from dflash import model as authors
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3Config


def make(folder, nested, top, target):
    """With weights large enough to matter. The published codebooks have no `.weight` in their names."""
    sizes = {"vocab_size": target.config.vocab_size, "hidden_size": target.config.hidden_size, "intermediate_size": 48}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 2}
    nested |= {"block_size": 5, "mask_token_id": 7, "target_layer_ids": [0, 2]}
    head_class = authors.DFlash2DraftModel if "selector_rank" in nested else authors.DFlashDraftModel
    top |= {"architectures": [head_class.__name__], "num_target_layers": target.config.num_hidden_layers}
    head = head_class(Qwen3Config(**sizes, **top, dflash_config=nested))
    head.config.save_pretrained(folder)
    tensors = {
        name.replace("codebook.weight", "codebook"): 0.3 * torch.randn_like(tensor) + ("norm" in name or "base" in name)
        for name, tensor in head.state_dict().items()
    }
    save_file(tensors, Path(folder, "model.safetensors"))


def scores(folder, target, tokens, root):
    """For the tokens after `tokens[root]`, given the true ones before each. Only a selector's candidates have one."""
    head_class = getattr(authors, Qwen3Config.from_pretrained(folder).architectures[0])
    head, ids = head_class.from_pretrained(folder, dtype=torch.float32).eval(), torch.tensor([tokens])
    states = target(ids[:, :root], output_hidden_states=True).hidden_states
    block = torch.tensor([[tokens[root], *[head.mask_token_id] * (head.block_size - 1)]])
    scale = authors._draft_value(head.config, "input_embedding_scale", 1.0)
    hidden = head(
        position_ids=torch.arange(root + head.block_size)[None],
        noise_embedding=authors._raw_input_embeddings(target, block, scale),
        target_hidden=authors.extract_context_feature(states, head.target_layer_ids),
    )[0, 1:]
    logits = head.compute_logits(hidden, target.lm_head)
    if head_class is authors.DFlashDraftModel:
        return logits.tolist()
    # Each position goes as a block of its own after its true predecessor. `select` passes its scores to the sampler.
    seen, to_probabilities = [], authors._sampling_probs
    authors._sampling_probs = lambda *arguments: seen.append(arguments[0]) or to_probabilities(*arguments)
    previous = ids[0, root : root + len(hidden)]
    _, candidates, _ = head.candidate_selector.select(hidden[:, None], logits[:, None], previous, 1.0)
    authors._sampling_probs = to_probabilities
    return torch.full_like(logits, -torch.inf).scatter(1, candidates[:, 0], seen[0][:, 0]).tolist()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(job["target"], dtype=torch.float32)
    for place, keys in job["make"].items():
        make(place, *keys, model)
    folders = [*job["load"], *job["make"]]
    print(json.dumps({folder: scores(folder, model, job["tokens"], job["root"]) for folder in folders}))
