"""A language model that is part of a larger one, which also reads images or audio. That one is its wrapper."""

from typing import Any

import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, AutoModelForSeq2SeqLM

# The first is preferred because it leaves out a wrapper's encoders. Some audio wrappers are registered under the last.
_AUTO_CLASSES = (AutoModelForCausalLM, AutoModelForMultimodalLM, AutoModelForSeq2SeqLM)


def auto_class(config: Any) -> Any:
    """The auto class of transformers that builds a model which continues text, or None if there is none."""
    if getattr(config, "is_encoder_decoder", False):
        return None
    return next((each for each in _AUTO_CLASSES if type(config) in each._model_mapping), None)


def text_writing_config(config: Any) -> Any:
    """A model that also speaks is a pipeline of models, with no forward of its own. The first of them writes text."""
    if not (config.sub_configs and auto_class(config)) or model_class(config).forward is not nn.Module.forward:
        return config
    part = next(filter(auto_class, (getattr(config, name) for name in config.sub_configs)), config)
    for key in ("dtype", "quantization_config"):
        if stated := getattr(config, key, None):
            setattr(part, key, stated)
    return part


def model_class(config: Any) -> Any:
    return auto_class(config)._model_mapping[type(config)]


def wrapper_class(config: Any) -> Any:
    """The class of the model with all its encoders, or None for one that reads only text."""
    return AutoModelForMultimodalLM._model_mapping.get(type(config), None)


def text_model(model: Any) -> Any:
    """The module that holds the embedding, the decoder layers and the final norm."""
    if not isinstance(model, nn.Module):  # a `StoredModel` holds them itself, and needs no modelling code
        return model
    while isinstance(model, transformers.PreTrainedModel) and (inner := model.get_decoder()) is not model:
        model = inner
    if isinstance(
        model, transformers.GenerationMixin
    ):  # it misnames its base model, so `get_decoder` does not find that
        return next((each for each in model.children() if isinstance(each, transformers.PreTrainedModel)), model)
    return model


def expose_output_layer(model: Any) -> Any:
    """Some wrappers do not pass `get_output_embeddings` on to their language model. Returns the model."""
    inner = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
    owner = next((each for each in inner if each.get_output_embeddings() is not None), None)
    if owner is None:
        raise ValueError("it names no output layer")
    if owner is not model:
        model.get_output_embeddings = owner.get_output_embeddings
    return model
