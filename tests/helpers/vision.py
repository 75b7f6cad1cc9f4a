"""Small random vision-language models with their real processors, and transformers' own way to run them on images."""

import base64
import copy
import io
import json
from importlib.util import find_spec

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from helpers.tiny import BOS, END, make_tokenizer

# It reads only lists of parts, as the templates of several real models do.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_TEXT = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512, "initializer_range": 0.2}
_TEXT |= {"bos_token_id": BOS, "eos_token_id": END, "pad_token_id": END}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.2}
_QWEN_PIXELS = ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1024}})
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN = {"pixels": _QWEN_PIXELS, "tokens": _QWEN_TOKENS, "mark": "<|vision_start|><|image_pad|><|vision_end|>"}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SQUARE = {"size": {"height": 16, "width": 16}}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

WRAPPERS = {
    "idefics3": {
        "config": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER, "scale_factor": 2},
        "pixels": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        "processor": ("Idefics3", {"image_seq_len": 4}),
        "tokens": {"image_token": "<image>"},
        "more_tokens": ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILES],
    },
    "llava": {
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"model_type": "clip_vision_model"},
            "vision_feature_layer": -1,
        },
        "pixels": ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": 16}),
        "processor": (
            "Llava",
            {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        ),
        "tokens": {"image_token": "<image>"},
    },
    "mistral3": {
        "config": {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        },
        "pixels": ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": 4}),
        "processor": ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
        "tokens": {"image_token": "[IMG]"},
        "more_tokens": ["[IMG_BREAK]", "[IMG_END]"],
    },
    "qwen2_5_vl": _QWEN
    | {
        "config": {
            "text_config": _TEXT | {"rope_parameters": _MROPE},
            "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        },
        "processor": ("Qwen2_5_VL", {}),
    },
    "qwen3_vl": _QWEN
    | {
        "config": {
            "text_config": _TEXT | {"rope_parameters": _MROPE | {"mrope_interleaved": True}},
            "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        },
        "processor": ("Qwen3VL", {}),
    },
    "qwen3_5": _QWEN
    | {
        "config": {
            "text_config": _TEXT
            | {"rope_parameters": _MROPE | {"mrope_interleaved": True, "partial_rotary_factor": 0.5}, "head_dim": 32}
            | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
            | {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"] * 2},
            "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16},
        },
        "processor": ("Qwen3VL", {}),
    },
    "gemma3": {
        "config": {"text_config": _TEXT | _WINDOWS, "vision_config": _TOWER, "mm_tokens_per_image": 16},
        "pixels": ("Gemma3", _SQUARE),
        "processor": ("Gemma3", {"image_seq_length": 16}),
        "tokens": _GEMMA_TOKENS,
        "mark": "<boi>",
    },
    "gemma4": {
        "config": {
            "text_config": _TEXT
            | _WINDOWS
            | {"global_head_dim": 32, "use_bidirectional_attention": "vision"}
            | {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 8},
            "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 128},
        },
        "pixels": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        "processor": ("Gemma4", {"image_seq_length": 70}),
        "tokens": _GEMMA_TOKENS | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        "more_tokens": ["<|video|>"],
    },
}


def save_wrapper(folder, name):
    """Returns the model and its processor. A processor's part for videos would need torchvision, and is left out."""
    spec, tokenizer = WRAPPERS[name], make_tokenizer(None)
    tokenizer.add_special_tokens({"extra_special_tokens": [*spec["tokens"].values(), *spec.get("more_tokens", ())]})
    tokenizer._set_model_specific_special_tokens(spec["tokens"])
    tokenizer.pad_token = tokenizer.eos_token
    template = _TEMPLATE.replace("PLACEHOLDER", spec.get("mark", spec["tokens"]["image_token"]))
    pixels = getattr(transformers, f"{spec['pixels'][0]}ImageProcessorPil")(**spec["pixels"][1])
    kind, options = getattr(transformers, f"{spec['processor'][0]}Processor"), spec["processor"][1]
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": pixels, "tokenizer": tokenizer}
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    processor = unchecked(**parts, chat_template=template, **options)

    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(text) for role, text in spec["tokens"].items()}
    config = AutoConfig.for_model(name, **copy.deepcopy(spec["config"]), **ids)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1 or not parameter.any():
                parameter += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = END
    for part in (model, tokenizer, pixels):
        part.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": kind.__name__, **options}))
    if find_spec("torchvision"):  # transformers then resizes with that, and gets slightly different pixels
        processor = transformers.AutoProcessor.from_pretrained(folder)
    return model.eval().requires_grad_(False), processor


def picture(seed, size=(40, 24)):
    """Coarse blocks of colour, which stay different when they are scaled down."""
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def encoded(image, kind="PNG"):
    image.save(content := io.BytesIO(), kind)
    return content.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def message(*parts, role="user"):
    """In the form that transformers takes."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def stock_inputs(processor, messages, **options):
    options |= {"add_special_tokens": False}
    return processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def stock_reply(model, processor, messages, max_new_tokens, **options):
    inputs = stock_inputs(processor, messages, **options)
    tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return tokens[0, inputs["input_ids"].shape[1] :].tolist()
