"""Apply a target's generation_config.json with transformers' own logits processors, or refuse it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers import GenerationConfig

from drafthead.inference.penalties import logit_bias, reply_penalties
from drafthead.inference.sequence import LogitsProcessor, SequenceState, StopCriterion
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, first_line

_UNSUPPORTED = {
    "num_beams": "beam search",
    "constraints": "constrained beam search",
    "force_words_ids": "constrained beam search",
    "penalty_alpha": "contrastive search",
    "dola_layers": "DoLa decoding",
    "guidance_scale": "classifier-free guidance",
    "token_healing": "token healing",
}
_TRIAL_PROMPT_TOKENS = 16

# The processors that run before the temperature and the filters, and those that run after them.
Processors = tuple[list[LogitsProcessor], list[LogitsProcessor]]


def check_generation_config(model_info: ModelInfo) -> None:
    """Refuse a setting that would change transformers' output and cannot be applied here. It needs no weights."""
    for key, value in model_info.generation.options.items():
        if problem := _problem(model_info, key, value):
            raise InputError(
                f"The target {model_info.name} sets {key} in its {model_info.generation.file}, {problem}. "
                f"Remove {key} from it, or from a local copy if it is a file on the Hub."
            )


def logits_processors(model_info: ModelInfo, sequence: SequenceState, device: torch.device) -> Processors:
    """The target's processors and the request's own, in the order in which transformers' `generate` runs them."""
    request, options = sequence.request, dict(model_info.generation.options)
    if penalty := request.sampling_params.repetition_penalty:
        options["repetition_penalty"] = penalty
    before: list[LogitsProcessor] = []
    after: list[LogitsProcessor] = []
    if options:
        prompt, max_new_tokens = request.prompt, sequence.max_new_tokens
        before, after = _build(model_info, options, prompt, max_new_tokens, sequence.end_tokens, device)
    if request.logit_bias:  # vLLM also adds it before the repetition penalty
        before.insert(0, logit_bias(request.logit_bias, device))
    if request.presence_penalty or request.frequency_penalty:
        before.append(reply_penalties(request.presence_penalty, request.frequency_penalty, len(request.prompt)))
    return [*before, *request.logits_processors], after


def stop_criterion(model_info: ModelInfo) -> StopCriterion | None:
    """Check the target's `stop_strings`. Unlike a request's, they also match special tokens and stay in the text."""
    if not (strings := model_info.generation.options.get("stop_strings")):
        return None
    criteria = transformers.StopStringCriteria(model_info.tokenizer, strings)

    def is_met(sequence: SequenceState) -> bool:
        end = sequence.position
        ids = torch.tensor([sequence.span(max(end - criteria.maximum_token_len, 0), end)])
        return bool(criteria(ids, None))

    return is_met


def _problem(model_info: ModelInfo, key: str, value: Any) -> str | None:
    """Why this setting cannot be applied, as a clause of the error message, or None if it can."""
    if key in _UNSUPPORTED:
        return f"which asks for {_UNSUPPORTED[key]}, and drafthead does not support that"
    if key == "watermarking_config" and "ngram_len" in value:
        return "which asks for SynthID, and drafthead does not support processors that keep state between tokens"
    try:
        if key == "stop_strings":
            stop_criterion(model_info)
            return None
        # Some processors check their token ids only when they first run.
        ids = torch.zeros(1, _TRIAL_PROMPT_TOKENS, dtype=torch.long)
        scores = torch.zeros(1, model_info.config.vocab_size)
        before, after = _build(model_info, {key: value}, ids[0].tolist(), 1, [0], ids.device)
        for processor in (*before, *after):
            processor(ids, scores)
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        return f"and transformers rejects its value: {first_line(error)}"
    return None if before or after else "which is not a logits processor, so drafthead cannot apply it"


def _build(
    model_info: ModelInfo,
    options: Mapping[str, Any],
    prompt: Sequence[int],
    max_new_tokens: int,
    end_tokens: Collection[int],
    device: torch.device,
) -> Processors:
    """Let transformers build the processors for these `options`, as its `generate` would."""
    config = GenerationConfig(**options, max_length=len(prompt) + max_new_tokens)
    if config.repetition_penalty is not None:
        config.repetition_penalty = float(config.repetition_penalty)  # transformers rejects a whole number
    if end_tokens:
        config.eos_token_id = sorted(end_tokens)
    else:
        config.exponential_decay_length_penalty = None  # there is no end token for it to favour
    # It stands in for a transformers model, which the fused backend does not keep. Processors need only its config.
    builder: Any = transformers.GenerationMixin()
    builder.config = model_info.config
    builder._prepare_special_tokens(config, device=device)
    # transformers puts a caller's processors just before the warpers, so a marker finds that place in its list.
    marker = object()
    processors = builder._get_logits_processor(
        config,
        input_ids_seq_length=len(prompt),
        encoder_input_ids=torch.tensor([prompt], device=device),
        logits_processor=transformers.LogitsProcessorList([marker]),
        device=device,
    )
    warpers_at = processors.index(marker)
    return processors[:warpers_at], processors[warpers_at + 1 :]
