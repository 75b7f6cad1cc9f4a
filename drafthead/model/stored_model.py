"""A stand-in for a transformers model, from which the fused backend reads a checkpoint's tensors as it needs them.

No modelling code is imported, nothing is widened as a whole, and a layer's tensors are freed once they are packed.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.quantized import Quantized
from drafthead.model.architecture import attention_kinds

Read = Callable[[str], Tensor | Quantized]
Shapes = dict[str, tuple[int, ...]]
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


class _Module:
    """Its attributes are the tensors and the modules under its prefix, and the few settings that modules hold."""

    def __init__(self, prefix: str, tree: dict[str, Any], read: Read, settings: dict[str, Any]) -> None:
        self._prefix, self._tree, self._read, self._settings = prefix, tree, read, settings

    def __getattr__(self, name: str) -> Any:
        if name not in self._tree:
            if name in self._settings:
                return self._settings[name]
            raise AttributeError(name)
        path, subtree = self._prefix + name, self._tree[name]
        setattr(
            self,
            name,
            value := _Module(f"{path}.", subtree, self._read, self._settings) if subtree else self._read(path),
        )
        return value

    def __iter__(self) -> Iterator["_Module"]:
        """The members of a list of modules. It does not keep them."""
        return (_Module(f"{self._prefix}{key}.", each, self._read, self._settings) for key, each in self._tree.items())


class StoredEmbedding:
    """It widens only the rows that are looked up."""

    def __init__(self, weight: Tensor | Quantized) -> None:
        self.weight = weight

    def __call__(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight) if isinstance(self.weight, Tensor) else self.weight.embed(tokens)


class StoredModel:
    def __init__(self, config: Any, read: Read, more_names: Collection[str] = ()) -> None:
        """`read` is asked for the names in `parameter_shapes`, and for `more_names`."""
        tree: dict[str, Any] = {}
        for name in (*parameter_shapes(config), *more_names):
            branch = tree
            for part in name.split("."):
                branch = branch.setdefault(part, {})
        settings = {
            "bias": None,
            "head_dim": _head_size(config),
            "top_k": getattr(config, "num_experts_per_tok", None),
            "norm_topk_prob": getattr(config, "norm_topk_prob", True),
        }
        root = _Module("", tree, read, settings)
        self.embed_tokens, self.norm = StoredEmbedding(root.model.embed_tokens.weight), root.model.norm
        self.layers = list(root.model.layers)
        self._output = root.model.embed_tokens if config.tie_word_embeddings else root.lm_head

    def get_input_embeddings(self) -> StoredEmbedding:
        return self.embed_tokens

    def get_output_embeddings(self) -> Any:
        return self._output


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def parameter_shapes(config: Any) -> Shapes:
    """By transformers' names, but with each expert's projections apart, as checkpoints have them."""
    hidden = config.hidden_size
    shapes: Shapes = {EMBEDDING: (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not config.tie_word_embeddings:
        shapes[OUTPUT] = shapes[EMBEDDING]
    for layer, kind in enumerate(attention_kinds(config)):
        own: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        own |= _delta_net(config) if kind == "linear_attention" else _attention(config)
        shapes |= {
            f"model.layers.{layer}.{name}": shape for name, shape in (own | _feed_forward(config, layer)).items()
        }
    return shapes


def _linear(name: str, outputs: int, inputs: int, has_bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if has_bias else {})


def _attention(config: Any) -> Shapes:
    model_type, hidden, size = config.model_type, config.hidden_size, _head_size(config)
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
    has_bias = model_type.startswith(("llama", "qwen3")) and config.attention_bias
    has_qkv_bias = has_bias or model_type == "qwen2" or (model_type == "qwen2_moe" and config.qkv_bias)
    is_gated = model_type.startswith("qwen3_5")
    return (
        _linear("self_attn.q_proj", queries * (2 if is_gated else 1), hidden, has_qkv_bias)
        | _linear("self_attn.k_proj", keys, hidden, has_qkv_bias)
        | _linear("self_attn.v_proj", keys, hidden, has_qkv_bias)
        | _linear("self_attn.o_proj", hidden, queries, has_bias)
        | {f"self_attn.{part}_norm.weight": (size,) for part in "qk" if model_type.startswith("qwen3")}
    )


def _delta_net(config: Any) -> Shapes:
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    shapes: Shapes = {"conv1d.weight": (channels, 1, config.linear_conv_kernel_dim), "A_log": (heads,)}
    shapes |= {"dt_bias": (heads,), "norm.weight": (config.linear_value_head_dim,), "out_proj.weight": (hidden, values)}
    for name, outputs in (("qkv", channels), ("z", values), ("a", heads), ("b", heads)):
        shapes |= _linear(f"in_proj_{name}", outputs, hidden)
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _feed_forward(config: Any, layer: int) -> Shapes:
    hidden = config.hidden_size

    def mlp(name: str, width: int, has_bias: bool = False) -> Shapes:
        gate, up = (_linear(f"{name}.{part}_proj", width, hidden, has_bias) for part in ("gate", "up"))
        return gate | up | _linear(f"{name}.down_proj", hidden, width, has_bias)

    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
    is_dense = layer in (getattr(config, "mlp_only_layers", None) or ())
    if not experts or is_dense or (layer + 1) % getattr(config, "decoder_sparse_step", 1):
        return mlp("mlp", config.intermediate_size, config.model_type == "llama" and config.mlp_bias)
    shapes = _linear("mlp.gate", experts, hidden)
    for expert in range(experts):
        width = config.intermediate_size if config.model_type == "mixtral" else config.moe_intermediate_size
        shapes |= mlp(f"mlp.experts.{expert}", width)
    if config.model_type in ("qwen2_moe", "qwen3_5_moe_text"):
        shapes |= mlp("mlp.shared_expert", config.shared_expert_intermediate_size)
        shapes |= _linear("mlp.shared_expert_gate", 1, hidden)
    return shapes
