"""The settings in a model's generation_config.json that change what it writes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

# Each request brings its own sampling parameters and length limit, so the model's defaults for them do not apply.
_SET_BY_THE_REQUEST = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("max_length", "max_new_tokens", "max_time", "num_return_sequences"),
}
_WITHOUT_EFFECT = {
    # These say how transformers runs and what it returns.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "transformers_version", "_from_model_config"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id"),
    # These tune transformers' own speculative decoding.
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "assistant_ensemble_weight", "speculation_type", "use_mtp"),
    # These tune beam search, which only num_beams turns on.
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),
    # A log-softmax at the very end changes neither the best token nor the distribution.
    "renormalize_logits",
}
# The value that turns a setting off, besides null and an empty list.
_OFF = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("remove_invalid_values", "token_healing"), False),
}


@dataclass(frozen=True)
class GenerationSettings:
    file: str  # the name of the file that holds them, or of a loaded model's attribute
    end_tokens: frozenset[int]  # as the file names them; `ModelInfo.end_tokens` adds the tokenizer's
    options: dict[str, Any]  # every other setting that is turned on and changes the output, as JSON values

    @classmethod
    def read(cls, folder: Path, model_config: Any) -> "GenerationSettings":
        if (folder / (file := "generation_config.json")).is_file():
            config = GenerationConfig.from_pretrained(folder)
        else:
            # Older models keep these settings in config.json, and AutoConfig drops all of them but the token ids.
            file = "config.json"
            config = GenerationConfig.from_pretrained(folder, config_file_name=file, _from_model_config=True)
            config.eos_token_id = GenerationConfig.from_model_config(model_config).eos_token_id
        return cls.of(config, file)

    @classmethod
    def of(cls, config: Any, file: str) -> "GenerationSettings":
        """A setting that a later transformers adds counts as one that changes the output."""
        stored = json.loads(config.to_json_string(use_diff=False))
        keys = vars(GenerationConfig()).keys() - _SET_BY_THE_REQUEST - _WITHOUT_EFFECT - {"eos_token_id"}
        if config.min_new_tokens is not None:
            keys.remove("min_length")  # transformers lets min_new_tokens win
        if config.top_k in (0, 1):
            keys.remove("penalty_alpha")  # contrastive search needs several candidates
        options = {key: stored[key] for key in sorted(keys) if stored.get(key) not in (None, [], _OFF.get(key))}
        ends = config.eos_token_id
        return cls(file, frozenset([ends] if isinstance(ends, int) else ends or ()), options)

    @property
    def repetition_penalty(self) -> float:
        return self.options.get("repetition_penalty") or 1.0

    def describe(self) -> dict[str, Any]:
        """Everything here that changes the output, as JSON values under the keys of generation_config.json."""
        return {"eos_token_id": sorted(self.end_tokens), **self.options}
