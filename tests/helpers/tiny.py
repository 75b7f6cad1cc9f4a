"""Small random models of real architectures, and references that share no code with the product."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
BOS, TURN, END = 0, 1, 2
VOCAB = 320
_CORPUS = [
    "user assistant system: the cat sat on the mat, and the dog ran to the river.",
    "What is the answer to this question? Write a function that returns the sum of the numbers.",
]

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
WINDOW = 8
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 64}

# name: (model type, what sets the family apart in its real configurations)
FUSED = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **_ALTERNATING}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": _YARN_ROPE}),
}
STOCK = {
    "gemma2": ("gemma2", {"head_dim": 8, "final_logit_softcapping": 3.0, **_ALTERNATING}),
    "gemma3": ("gemma3_text", {"head_dim": 8, **_ALTERNATING}),
    "granite": ("granite", {"logits_scaling": 4.0, "embedding_multiplier": 3.0}),
    "phi": ("phi", {"partial_rotary_factor": 0.5}),
    "phi3": ("phi3", {"sliding_window": WINDOW}),
    "moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "gpt_oss": ("gpt_oss", {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, **_ALTERNATING}),
    "gpt2": ("gpt2", {}),
}
_GATED_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_GATED_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
RECURRENT = {
    "qwen3_5": ("qwen3_5_text", {**_GATED_DELTA, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "conv", "full_attention", "conv"]}),
}
ARCHITECTURES = FUSED | STOCK


def make_tokenizer(template=CHAT_TEMPLATE):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = ["<s>", "<|turn|>", "<|end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(_CORPUS, trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<|end|>", chat_template=template)


def save_model(folder, name="llama", seed=0, **changes):
    model_type, options = (ARCHITECTURES | RECURRENT)[name]
    tokens = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": END, "pad_token_id": END}
    # At the default range of 0.02, a wrong mask hardly moves the logits.
    settings = {**_SIZES, **tokens, "initializer_range": 0.2, **options, **changes}
    model_type = settings.pop("model_type", model_type)
    if model_type == "gpt2":
        del settings["num_key_value_heads"], settings["intermediate_size"]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # gains of 1 and biases of 0 would hide their own omission
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    make_tokenizer(None if model_type == "gpt2" else CHAT_TEMPLATE).save_pretrained(folder)
    return folder


def save_decisive_model(folder, **changes):
    """A random model is unsure of every token. This one's choices are clear enough to be learnt."""
    model = stock_model(save_model(folder, "qwen3", **changes))
    model.lm_head.weight *= 10
    model.save_pretrained(folder)
    return folder


def stock_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def reference_reply(model, prompt, max_new_tokens, **options):
    ids = torch.tensor([prompt])
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, **options
    )
    return out[0, len(prompt) :].tolist()


def random_tokens(count, seed=0):
    return torch.randint(3, VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def sample(length, prompt, seed=0):
    return torch.tensor(random_tokens(length, seed)), torch.arange(length) >= prompt
