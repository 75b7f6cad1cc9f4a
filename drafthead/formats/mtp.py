"""MTP has no other layouts: engines serve only the module that a model ships with, and drafthead does not read that."""

import re

from drafthead.formats.layouts import Config, FamilyFormat
from drafthead.formats.weights import Shapes
from drafthead.runtime.errors import InputError


class MtpFormat(FamilyFormat):
    def recognises(self, config: Config, shapes: Shapes) -> bool:
        return any(re.search(r"eh_proj|(^|\.)mtp(_layers)?\.", name) for name in shapes)

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        raise InputError(f"{name} is a model's own MTP module, which is not read. Train head.type=mtp.")
