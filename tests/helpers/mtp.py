"""Tiny checkpoints that ship an MTP module, under the tensor names of the published ones."""

import json
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.policy import TreeConfig
from drafthead.inference.replay import DrafterFeed
from drafthead.model.packed import PackedBatch
from helpers.doubles import forced_logits

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import tiny_architectures

LAYERS = 4


def _layout(block, enorm, hnorm, projection, norm=None):
    return {"": block, "enorm": enorm, "hnorm": hnorm, "eh_proj": projection, "norm": norm}


def _within(prefix, *parts):
    return _layout(prefix, *(prefix + part for part in parts))


QWEN = _layout("mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
DEEPSEEK = _within(f"model.layers.{LAYERS}.", "enorm", "hnorm", "eh_proj", "shared_head.norm")
# name: (architecture, layout, the block's kind of attention if it is not that of the first layer)
MODELS = {
    "qwen3_next": ("qwen3_next", QWEN, "full_attention"),
    "qwen3_5": ("qwen3_5", QWEN, "full_attention"),  # a vision wrapper
    "qwen3_5_moe": ("qwen3_5_moe", QWEN, "full_attention"),
    "mellum": ("mellum", QWEN, "sliding_attention"),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK, None),
    "deepseek_v32": ("deepseek_v32", DEEPSEEK, None),
    "glm_moe_dsa": ("glm_moe_dsa", DEEPSEEK, None),
    "glm4_moe": ("glm4_moe", DEEPSEEK, None),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK, None),
    "hy_v3": ("hy_v3", _within(f"model.layers.{LAYERS}.", "enorm", "hnorm", "eh_proj", "final_layernorm"), None),
    "step3p7": ("step3p7", DEEPSEEK | {"norm": f"model.layers.{LAYERS}.transformer.shared_head.norm"}, None),
    "ernie4_5_moe": (
        "ernie4_5_moe",
        _layout("model.mtp_block.0.", "model.mtp_emb_norm.0", "model.mtp_hidden_norm.0", "model.mtp_linear_proj.0"),
        None,
    ),
    "mimo": (
        "qwen2",
        _within("model.mtp_layers.0.", "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"),
        None,
    ),
    "mimo_v2_flash": (
        "mimo_v2_flash",
        _within("model.mtp.layers.0.", "enorm", "hnorm", "eh_proj", "final_layernorm"),
        "sliding_attention",
    ),
}


def save_with_module(folder, name, dtype=torch.float32, copying=False, changes=None, **saving):
    """Save a model with a module, and return both as transformers computes them.

    The module's block is built by transformers' `MtpModel`. `save_pretrained` names its tensors, as those of the
    model's last layer. With `copying`, the layers of both add little to a token's embedding, so they often agree.
    """
    architecture, layout, kind = MODELS[name]
    model = next(each for each in tiny_architectures.candidates(architecture) if isinstance(each, torch.nn.Module))
    if name == "mellum":  # its default configuration has no sliding layers, and its published one has
        changes = {"layer_types": ["sliding_attention", "full_attention"] * 2}
    if changes:
        model.config.get_text_config().update(changes)
        model = type(model)(model.config).requires_grad_(False)
        model.get_decoder().norm.weight.add_(0.3 * torch.randn(model.lm_head.in_features))
    if copying:
        model.lm_head.weight *= 5
        _quieten(model.get_decoder().layers)
    model.to(dtype).eval().save_pretrained(folder, **saving)
    tiny_architectures.save_tokenizer(folder)
    config, decoder = model.config.get_text_config(), model.get_decoder()
    stated = {"num_mtp_layers": 1, "mtp_hidden_states_first": "input_proj" in layout["eh_proj"]}
    if getattr(config, "layer_types", None):
        stated["mtp_layer_types"] = [kind or config.layer_types[0]]
    if getattr(config, "mlp_layer_types", None):
        stated["mtp_mlp_layer_types"] = ["dense" if name == "mimo_v2_flash" else "sparse"]
    for key, value in stated.items():
        setattr(config, key, value)
    if name == "mellum":  # its published configuration states the module's layer
        model.config.save_pretrained(folder)
    module = MtpModel(model, 1).to(dtype).eval().requires_grad_(False)
    (layer,) = module.layers
    layer.mtp_block.register_forward_hook(lambda _block, _inputs, out: out[0] if isinstance(out, tuple) else out)
    for part in ("enorm", "hnorm", "post_norm"):  # transformers takes the first norm that it finds, of any width
        setattr(layer, part, type(decoder.norm)(config.hidden_size, eps=config.rms_norm_eps).to(dtype))
    for tensor in layer.requires_grad_(False).state_dict().values():
        tensor.copy_(0.2 * torch.randn(tensor.shape) + (tensor if tensor.dim() == 1 else 0))
    if copying:
        _quieten(layer.mtp_block)
        layer.eh_proj.weight.mul_(0.1).diagonal(config.hidden_size * stated["mtp_hidden_states_first"]).add_(1)
        for ours in (layer.enorm, layer.hnorm):
            ours.weight.fill_(round(float(decoder.norm.weight.mean())))
        layer.post_norm.weight.copy_(decoder.norm.weight)
    if not layout["norm"]:
        layer.post_norm = decoder.norm
    parts = {"enorm": layer.enorm, "hnorm": layer.hnorm, "eh_proj": layer.eh_proj, "norm": layer.post_norm}
    tensors = {f"{layout[key]}.weight": part.weight.detach().clone() for key, part in parts.items() if layout[key]}
    if name == "step3p7":
        module.shared_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False).requires_grad_(False)
        tensors[layout["norm"].replace(".norm", ".output.weight")] = module.shared_head.weight.detach().clone()
    # transformers gives every module the state after the final norm. vLLM gives these two the state before it.
    module.reads_before_norm, module.feeds_back_before_norm = name in ("mimo", "step3p7"), name == "step3p7"
    last, decoder.layers[-1] = decoder.layers[-1], layer.mtp_block
    model.save_pretrained(folder / "block")
    decoder.layers[-1] = last
    for stored, tensor in load_file(folder / "block" / "model.safetensors").items():
        if match := re.fullmatch(rf"model\.(?:language_model\.)?layers\.{len(decoder.layers) - 1}\.(.+)", stored):
            inner = match[1].replace("post_attention", "pre_mlp") if name == "mimo_v2_flash" else match[1]
            tensors[layout[""] + inner] = tensor.clone()
    for path in (folder / "block").iterdir():
        path.unlink()
    (folder / "block").rmdir()
    add_tensors(folder, tensors)
    return model, module


def _quieten(layers):
    for name, weights in layers.named_parameters():
        if re.search(r"(o|out|down)_proj", name):
            weights *= 0.015


def add_tensors(folder, tensors):
    """They go into the last shard, beside tensors of the model."""
    path = sorted(folder.glob("model*.safetensors"))[-1]
    merged = {name: tensor.clone() for name, tensor in load_file(path).items()} | tensors
    path.unlink()
    save_file(merged, path, {"format": "pt"})
    if (index := folder / "model.safetensors.index.json").exists():
        content = json.loads(index.read_text())
        content["weight_map"] |= dict.fromkeys(tensors, path.name)
        index.write_text(json.dumps(content))


def all_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@torch.no_grad()
def reference_logits(model, module, tokens, root, steps):
    """The module's logits for the tokens after `root`. Each step is one pass over the whole text, with no cache."""
    ids, found, before_norm = torch.tensor([tokens]), [], []

    def keep(_norm, inputs):
        before_norm.append(inputs[0])

    with model.get_decoder().norm.register_forward_pre_hook(keep):
        states = model(input_ids=ids[:, :root], output_hidden_states=True).hidden_states[-1]
    states = before_norm[-1] if getattr(module, "reads_before_norm", False) else states
    for end in range(root + 1, root + 1 + steps):
        with module.layers[0].post_norm.register_forward_pre_hook(keep):
            out = module.forward_layer(0, states, torch.arange(1, end)[None], None, input_ids=ids[:, 1:end])
        found.append(module.shared_head(out[0, -1]))
        out = before_norm[-1] if getattr(module, "feeds_back_before_norm", False) else out
        states = torch.cat([states, out[:, -1:]], dim=1)
    return found


def drafted_logits(head, target, tokens, roots, steps):
    """By root, the drafter's [steps, V] logits down the text. The path runs beside a decoy, to test the mask too."""
    packed = PackedBatch.of([(torch.tensor(tokens), torch.ones(len(tokens), dtype=torch.bool))], 64, target.device)
    features, drafter = target.features(packed, head.taps), head_drafter(head, target)
    feed, seen, found = DrafterFeed(drafter, target, TreeConfig(16, 16)), 0, {}

    with torch.no_grad():
        for root in roots:
            feed.extend(0, tokens[seen : root + 1], {layer: states[seen:root] for layer, states in features.items()})
            seen, found[root] = root, forced_logits(drafter, 0, tokens[root], root, tokens[root + 1 : root + steps])
    return found
