"""The keys of another project's config.json. One that no importer reads may change what the head computes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from drafthead.runtime.errors import require

# These describe the files, the target, the training or the serving, and no engine computes anything from them.
_METADATA = {
    # transformers
    *("architectures", "auto_map", "dtype", "torch_dtype", "use_cache", "return_dict", "torchscript", "use_bfloat16"),
    *("output_hidden_states", "output_attentions", "chunk_size_feed_forward", "id2label", "label2id", "num_labels"),
    *("problem_type", "finetuning_task", "tokenizer_class", "prefix", "task_specific_params", "pruned_heads"),
    *("is_encoder_decoder", "is_decoder", "add_cross_attention", "cross_attention_hidden_size", "initializer_range"),
    *("tie_encoder_decoder", "tie_word_embeddings", "pretraining_tp", "attn_implementation", "gradient_checkpointing"),
    *("max_sequence_length", "max_seq_len", "seq_length", "model_type", "is_llama_config", "transformers.js_config"),
    # the settings of `generate`, which transformers 4 kept here
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups", "temperature"),
    *("top_k", "top_p", "typical_p", "repetition_penalty", "length_penalty", "diversity_penalty", "bad_words_ids"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_return_sequences", "output_scores"),
    *("return_dict_in_generate", "remove_invalid_values", "suppress_tokens", "begin_suppress_tokens"),
    *("epsilon_cutoff", "eta_cutoff", "encoder_repetition_penalty"),
    # trainers
    *("speculators_model_type", "speculators_config", "transformer_layer_config", "embed_requires_grad", "drafthead"),
    *("target_model_type", "num_target_layers", "ttt_steps", "ttt_length", "version", "license", "description"),
    # What is left of a target's mixture of experts. A head that had one would have its tensors.
    *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
}
_METADATA_PATTERN = re.compile(
    r"^_|_token_(ids?|index)$|name_or_path$|_version$|_plan$|dropout|(^|_)(loss|router|experts?|moe)(_|$)"
)


def check_keys(
    name: str, keys: Mapping[str, Any], read: Collection[str], usual: Mapping[str, Collection[Any]], section: str = ""
) -> None:
    """Refuse the head `name` if its configuration, or a `section` of that, has a key that would be passed over.

    `read` holds the keys that the importer honours. `usual` holds those that select a variant which drafthead lacks,
    each with its values for the heads that it has. A key that is null or empty selects nothing.
    """
    place = f"the {section} of its config.json" if section else "its config.json"
    for key, value in keys.items():
        if key in read or value in (None, "", [], {}):
            continue
        if key in usual:
            refuse_if(value not in usual[key], name, f"the {key} {_shortened(value)}")
        else:
            require(
                key in _METADATA or _METADATA_PATTERN.search(key),
                f"The head {name} has the key {_shortened(key)} in {place}. drafthead does not know it, "
                "and it may change what the head computes. If it does not, remove it. Otherwise use another head.",
            )


def refuse_if(unsupported: object, name: str, what: str) -> None:
    require(not unsupported, f"The head {name} has {what}, which drafthead does not compute. Use or train another.")


def _shortened(value: object) -> str:
    return text if len(text := str(value)) <= 60 and text.isprintable() else f"{text[:57]!r}..."
