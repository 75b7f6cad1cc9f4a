"""A draft model on disk: an ordinary transformers folder, with our metadata if drafthead distilled it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.engines import Method
from drafthead.formats.head import read_sharpness
from drafthead.formats.layouts import FamilyFormat
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.draft_model import DraftModel, DraftModelSettings
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_hf_model
from drafthead.model.readout import Readout
from drafthead.runtime.errors import require
from drafthead.runtime.hashing import digest


class DraftModelFormat(FamilyFormat):
    methods = (
        Method(
            "draft_model",
            {"vllm": "draft_model", "sglang": "STANDALONE", "trtllm": "Draft_Target", "llamacpp": "draft-simple"},
            loads_unexported=True,
        ),
    )


class StoredDraftModel:
    """A draft model whose weights are not loaded yet. It has the interface of `StoredHead` where both apply."""

    head_type = "draft_model"
    is_imported = False  # an export always keeps a draft model's own output layer

    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self.name, self.model_info = name, ModelInfo(name, "draft model")
        self.folder, self.metadata = self.model_info.folder, dict(metadata)
        self.template_args: dict[str, Any] = dict(metadata.get("template_args", {}))
        self.sharpness = read_sharpness(metadata, name)
        require(
            not self.model_info.chains_only,
            f"The draft model {name} {self.model_info.tree_obstacle}, so it cannot grow a tree. "
            "Use one with plain attention.",
        )

    def check_fits(self, target: ModelInfo) -> None:
        """Only the tokenizers are compared: either model may pad its matrices with rows that stand for no text."""
        ours, theirs = self.model_info.tokenizer.get_vocab(), target.tokenizer.get_vocab()
        differing = sorted(ours.items() ^ theirs.items(), key=lambda entry: entry[::-1])
        text = differing[0][0] if differing else ""
        require(
            not differing,
            f"The draft model {self.name} has another vocabulary than {target.name}: {text!r} is token "
            f"{ours.get(text, 'none')} in one and {theirs.get(text, 'none')} in the other. "
            "Use a smaller model of the target's own family.",
        )

    def check_exportable(self, as_gguf: bool) -> None:
        require(
            not self.model_info.adapter, f"The draft model {self.name} is an adapter. Merge it into its base first."
        )
        require(
            not self.model_info.gguf,
            f"The draft model {self.name} is a GGUF file. Give it to llama.cpp as it is, with -md.",
        )
        if as_gguf:
            from drafthead.formats.gguf_file import check_convertible  # only GGUF needs the gguf package

            check_convertible(self.model_info)

    def resolve_settings(self, wanted: HeadSettings, target: ModelInfo) -> HeadSettings:
        return replace(wanted, draft_vocab_size=self.model_info.config.vocab_size)

    def load_for_training(self, target: ModelInfo, settings: HeadSettings, dtype: torch.dtype) -> DraftModel:
        assert isinstance(settings, DraftModelSettings)
        model = load_hf_model(self.model_info, dtype, torch.device("cpu"))
        with self.model_info.reading("layers"):
            readout, _ = Readout.of(model)
        require(
            readout.reads_last_state,
            f"The draft model {self.name} transforms its last hidden state, so it cannot be tuned. Use another.",
        )
        return DraftModel(settings, model, target.config.vocab_size, readout)

    def fingerprint(self) -> str:
        return digest(self.model_info.basic_output_hashes(), self.sharpness)

    def save(self, head: Head, folder: Path, metadata: Mapping[str, Any]) -> None:
        """Merge the LoRA of `head`, which `load_for_training` returned, and save the model with its tokenizer."""
        assert isinstance(head, DraftModel)
        model = head.merged(self.model_info.stored_dtype or torch.float32)
        model.config.drafthead = dict(metadata)
        model.save_pretrained(folder)
        self.model_info.tokenizer.save_pretrained(folder)
