"""A new MTP head has no other layouts. Engines serve only a model's own module, which `mtp_module.py` reads."""

import re

from drafthead.formats.layouts import Config, FamilyFormat
from drafthead.formats.weights import Shapes
from drafthead.runtime.errors import InputError

MTP_MODULE = "mtp_module"  # the key of config.json that marks a tuned module


class MtpFormat(FamilyFormat):
    def recognises(self, config: Config, shapes: Shapes) -> bool:
        return any(re.search(r"eh_proj|(^|\.)mtp(_layers)?\.", name) for name in shapes)

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        raise InputError(
            f"{name} is an MTP module without its model. Name the whole model as the target, and use --drafter mtp, "
            "or head.type=mtp with that model as head.init."
        )
