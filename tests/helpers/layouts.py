"""Other projects' heads, written from their documented layouts, and what they compute. No code of the product."""

import fnmatch
import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from helpers.tiny import VOCAB

TAPS = "eagle_aux_hidden_state_layer_ids"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA = {**SIZES, "model_type": "llama", "num_hidden_layers": 1, "vocab_size": VOCAB, "rms_norm_eps": 1e-5}


def layer_shapes(config, prefix, inputs=1, norms=("input_layernorm",), qk_norm=False):
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    size = config.get("head_dim", width // heads)
    rows = {"q": heads * size, **dict.fromkeys("kv", config.get("num_key_value_heads", heads) * size)}
    shapes = {f"self_attn.{part}_proj": [count, inputs * width] for part, count in rows.items()}
    shapes |= {"self_attn.o_proj": [width, heads * size], "mlp.down_proj": [width, inner]}
    shapes |= {"mlp.gate_proj": [inner, width], "mlp.up_proj": [inner, width]}
    shapes |= {norm: [width] for norm in (*norms, "post_attention_layernorm")}
    shapes |= {f"self_attn.{part}_norm": [size] for part in "qk" if qk_norm}
    biased = {"attention_bias": "self_attn.[qkvo]_proj", "qkv_bias": "self_attn.[qkv]_proj", "mlp_bias": "mlp.*"}
    biases = [name for key, names in biased.items() if config.get(key) for name in fnmatch.filter(shapes, names)]
    weights = {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{prefix}{name}.bias": shapes[name][:1] for name in biases}


def later_shapes(config, norm="input_layernorm", qk_norm=False):
    layers = (layer_shapes(config, f"layers.{n}.", 1, (norm,), qk_norm) for n in range(1, config["num_hidden_layers"]))
    return {name: shape for shapes in layers for name, shape in shapes.items()}


def eagle3_shapes(config, prefix="midlayer.", qk_norm=False, later_norm="input_layernorm"):
    width, rows = config["hidden_size"], config["draft_vocab_size"]
    shapes = {"fc.weight": [width, 3 * width], "norm.weight": [width], "lm_head.weight": [rows, width]}
    shapes |= {"d2t": [rows], "t2d": [config["vocab_size"]]} if rows < config["vocab_size"] else {}
    shapes |= later_shapes(config, later_norm, qk_norm)
    return shapes | layer_shapes(config, prefix, 2, ("input_layernorm", "hidden_norm"), qk_norm)


def eagle_shapes(config, bias=True):
    width = config["hidden_size"]
    shapes = {"fc.weight": [width, 2 * width], **({"fc.bias": [width]} if bias else {})}
    return shapes | layer_shapes(config, "layers.0.", norms=()) | later_shapes(config)


def dflash_shapes(config, taps, markov_rank=0):
    width = config["hidden_size"]
    shapes = {"fc.weight": [width, taps * width], "hidden_norm.weight": [width], "norm.weight": [width]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= layer_shapes(config, f"layers.{layer}.", qk_norm=True)
    return shapes | {f"markov_head.markov_w{n}.weight": [VOCAB, markov_rank] for n in (1, 2) if markov_rank}


def medusa_shapes(heads, depth=1, outputs=True):
    blocks = [f"{k}.{j}.linear" for k in range(heads) for j in range(depth)]
    shapes = {f"{block}.weight": [32, 32] for block in blocks} | {f"{block}.bias": [32] for block in blocks}
    return shapes | {f"{k}.{depth}.weight": [VOCAB, 32] for k in range(heads) if outputs}


def random_tensors(shapes, dtype=torch.float16):
    torch.manual_seed(3)
    tensors = {name: (0.2 * torch.randn(shape) + ("norm" in name)).to(dtype) for name, shape in shapes.items()}
    if "d2t" in shapes:
        kept = torch.randperm(*shapes["t2d"])[: shapes["d2t"][0]].sort().values
        tensors["d2t"] = kept - torch.arange(len(kept))
        tensors["t2d"] = torch.isin(torch.arange(*shapes["t2d"]), kept)
    return tensors


def write(folder, config, tensors, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save = save_file if ".safetensors" in file else torch.save
    if not file.endswith(".index.json"):
        save(tensors, folder / file)
        return folder
    stem, ending = file.removesuffix(".index.json").split(".")
    shards = {name: f"{stem}-0000{1 + index % 2}-of-00002.{ending}" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / file).write_text(json.dumps({"weight_map": shards}))
    return folder


class Reference:
    """Logits over the target's vocabulary for the tokens after `tokens[root]`, given the true ones before each."""

    def __init__(self, model, config, tensors, tokens, root, theta=10000.0):
        self.w = {name.replace("midlayer.", "layers.0."): tensor.float() for name, tensor in tensors.items()}
        self.config, self.tokens, self.root = config, tokens, root
        self.size = config.get("head_dim", 8)
        self.rope = LlamaRotaryEmbedding(LlamaConfig(head_dim=self.size, rope_theta=theta))
        self.states = model(torch.tensor([tokens[:root]]), output_hidden_states=True).hidden_states
        self.embedding = self.w.get("embed_tokens.weight", model.get_input_embeddings().weight)
        self.w.setdefault("lm_head.weight", model.get_output_embeddings().weight)

    def linear(self, x, name):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, x, name):
        weight = self.w.get(f"{name}.weight")
        return x if weight is None else F.rms_norm(x, x.shape[-1:], weight, self.config["rms_norm_eps"])

    def layer(self, name, residual, seen, causal=True):
        q, k, v = (self.linear(seen, f"{name}.self_attn.{x}_proj").unflatten(-1, (-1, self.size)) for x in "qkv")
        q, k = self.norm(q, f"{name}.self_attn.q_norm"), self.norm(k, f"{name}.self_attn.k_norm")
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        q, k = apply_rotary_pos_emb(q, k, *self.rope(seen, torch.arange(seen.shape[1])[None]))
        mask = torch.ones(seen.shape[1], seen.shape[1], dtype=torch.bool).tril() if causal else None
        if causal and (self.config.get("layer_types") or [""] * 9)[int(name[-1])] == "sliding_attention":
            mask = mask.triu(1 - self.config["sliding_window"])
        attended = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)
        x = residual + self.linear(attended[:, -residual.shape[1] :], f"{name}.self_attn.o_proj")
        inner = self.norm(x, f"{name}.post_attention_layernorm")
        gated = F.silu(self.linear(inner, f"{name}.mlp.gate_proj")) * self.linear(inner, f"{name}.mlp.up_proj")
        return x + self.linear(gated, f"{name}.mlp.down_proj")

    def later_layers(self, x):
        """The last position's output. A layer has its input norm under one of two names."""
        for name in (f"layers.{layer}" for layer in range(1, self.config["num_hidden_layers"])):
            x = self.layer(name, x, self.norm(self.norm(x, f"{name}.input_layernorm"), f"{name}.hidden_norm"))
        return x[:, -1:]

    def logits(self, x):
        logits = self.linear(x, "lm_head") * self.config.get("logit_scale", 1)
        return cap * (logits / cap).tanh() if (cap := self.config.get("final_logit_softcapping")) else logits

    def joined(self, taps):
        return torch.cat([self.states[tap] for tap in taps], -1)

    def following(self, states):
        return self.embedding[torch.tensor([self.tokens[1 : states.shape[1] + 1]])]

    def eagle3(self, taps, steps=3):
        g = self.linear(self.norm(self.joined(taps), "input_norm"), "fc")
        for _ in range(steps):
            normed = self.norm(g, "layers.0.hidden_norm")
            both = torch.cat([self.norm(self.following(g), "layers.0.input_layernorm"), normed], -1)
            h = self.later_layers(
                self.layer("layers.0", normed if self.config.get("norm_before_residual") else g, both)
            )
            logits = self.logits(self.norm(h, "norm"))[0, 0]
            ids = torch.arange(len(logits)) + self.w.get("d2t", torch.zeros(1)).long()
            yield torch.full([VOCAB], -torch.inf).index_copy(0, ids, logits)
            g = torch.cat([g, h], 1)

    def eagle(self, steps=2):
        features = self.states[-1]
        for _ in range(steps):
            x = self.linear(torch.cat([self.following(features), features], -1), "fc")
            features = torch.cat([features, self.later_layers(self.layer("layers.0", x, x))], 1)
            yield self.logits(features[0, -1])

    def dflash(self, taps, block, mask, from_anchor=False):
        context = self.norm(self.linear(self.joined(taps), "fc"), "hidden_norm")
        x = self.embedding[torch.tensor([[self.tokens[self.root], *[mask] * (block - 1)]])]
        for name in (f"layers.{layer}" for layer in range(self.config["num_hidden_layers"])):
            x = self.layer(name, x, torch.cat([context, self.norm(x, f"{name}.input_layernorm")], 1), causal=False)
        for step, logits in enumerate(self.linear(self.norm(x, "norm"), "lm_head")[0, 0 if from_anchor else 1 :]):
            if (before := self.w.get("markov_head.markov_w1.weight")) is not None:
                logits = logits + self.linear(before[self.tokens[self.root + step]], "markov_head.markov_w2")
            yield logits

    def medusa(self, heads, depth=1):
        for k in range(heads):
            x = self.states[-1][0, -1]
            for j in range(depth):
                x = x + F.silu(self.linear(x, f"{k}.{j}.linear"))
            yield self.linear(x, f"{k}.{depth}" if f"{k}.{depth}.weight" in self.w else "lm_head")
