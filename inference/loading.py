"""`drafthead.load`: from a target and drafters, in the forms in which callers hold them, to a `Decoder`."""

import os
from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from drafthead.formats.mtp_module import OWN_MODULE
from drafthead.formats.stored import is_drafter
from drafthead.inference import arguments
from drafthead.inference.decoder import Decoder, DecoderPlan
from drafthead.inference.drafters.choice import named_target
from drafthead.inference.options import TreeOptions
from drafthead.model.device import dtype_name
from drafthead.model.info import ModelInfo
from drafthead.model.loaded_info import LoadedModelInfo, is_loaded_model
from drafthead.model.loading import load_target
from drafthead.model.vision import vision_of
from drafthead.model.wrapper import wrapper_class
from drafthead.runtime.errors import InputError

Name = str | os.PathLike[str]


def load(
    target: Name | torch.nn.Module | None = None,
    drafter: Name | Sequence[Name] | None = "none",
    *,
    tokenizer: Any = None,
    tuned: Name | None = None,
    workload: str | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    draft_device: str | torch.device | None = None,
    backend: str = "auto",
    template_args: Mapping[str, Any] | None = None,
    **tree_options: Any,
) -> Decoder:
    """Load a target and a drafter, or several to merge. The options are those of `drafthead generate`.

    `target` is a model's folder or Hub id, or a loaded transformers model, which stays as it is. A head names its own
    target, so it can be given alone, in either place. `tree_options` are the fields of `TreeOptions`, such as `nodes`.
    """
    with arguments.naming_keywords():
        tree_types = arguments.field_types(TreeOptions)
        *named, _ = signature(load).parameters
        arguments.refuse_unknown("load", tree_options, [*named, *tree_types])
        tree = TreeOptions(**arguments.checked_options(tree_options, tree_types))
        tuned = None if tuned is None else arguments.checked_path("tuned", tuned)
        workload = arguments.checked("workload", workload, str | None)
        backend = arguments.checked("backend", backend, str)
        dtype, device = _torch_name("dtype", dtype, torch.dtype), _torch_name("device", device, torch.device)
        draft_device = None if draft_device is None else _torch_name("draft_device", draft_device, torch.device)
        if not (tokenizer is None or isinstance(tokenizer, PreTrainedTokenizerBase)):
            raise arguments.wrong_type("tokenizer", "a loaded transformers tokenizer", tokenizer)
        if not (template_args is None or _has_string_keys(template_args)):
            raise arguments.wrong_type("template_args", "a dict with strings as keys", template_args)

        model_info, drafters = _open_target(target, _drafter_names(drafter), tokenizer)
        plan = DecoderPlan(
            model_info,
            drafters,
            tree,
            template_args=template_args,
            draft_device=draft_device,
            backend=backend,
            adaptive=True,
            tuned=tuned,
            workload=workload,
        )
        decoder = Decoder(plan, loaded := load_target(model_info, dtype, device, backend))
        if isinstance(model_info, LoadedModelInfo) and wrapper_class(model_info.full_config) and loaded.reads_images:
            vision_of(loaded)  # it has no files from which to load its vision tower later
    model_info.release()
    return decoder


def _torch_name(name: str, value: object, kind: type) -> str:
    if not isinstance(value, str | kind):
        raise arguments.wrong_type(name, f"a string or a torch.{kind.__name__}", value)
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)


def _has_string_keys(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _drafter_names(drafter: object) -> list[str]:
    given = drafter if isinstance(drafter, list | tuple) else [] if drafter is None else [drafter]
    # A path object drops the "./" that tells a folder from the name of a drafter.
    given = [f"./{name}" if isinstance(name, os.PathLike) and os.fspath(name) == OWN_MODULE else name for name in given]
    return [arguments.checked_path("drafter", name, "a name or a path, or a list of them") for name in given]


def _open_target(target: object, drafters: list[str], tokenizer: Any) -> tuple[ModelInfo, list[str]]:
    """The target, and the drafters, which gain the head that was given in its place."""
    if is_loaded_model(target):
        return LoadedModelInfo(target, tokenizer), drafters
    if target is not None:
        name = arguments.checked_path("target", target, "a folder, a Hub id or a loaded transformers model")
        # The name is first opened as a model, which is the usual case and asks the Hub only once.
        try:
            model_info = ModelInfo(name, tokenizer=tokenizer)
            if not is_drafter(str(model_info.folder)):
                return model_info, drafters
        except InputError:
            if not is_drafter(name):
                raise
        drafters = [name, *drafters]
    return named_target(drafters, tokenizer), drafters
