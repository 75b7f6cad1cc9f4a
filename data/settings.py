"""The `data` section of a recipe."""

import math
import os
import shlex
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from drafthead.chat.processor import PROCESSOR_KWARGS
from drafthead.data.sources.records import decoded, detect_encoding
from drafthead.data.sources.spec import Source, SourceSpec
from drafthead.runtime.errors import InputError, require, require_at_least
from drafthead.runtime.files import is_valid_text, user_path
from drafthead.runtime.http_client import check_address

MAX_TEMPLATE_CHARACTERS = 1_000_000
_OWN_ENGINE_OPTIONS = ("--host", "--port", "--uds", "--api-key", "--hf-token", "--kv-transfer-config")

EndpointApi = Literal["auto", "vllm", "llamacpp", "completions", "chat"]


@dataclass(frozen=True)
class DataSettings:
    """A run chooses the sizes that its recipe leaves open, so their defaults here apply only outside of one."""

    sources: tuple[SourceSpec, ...] = ()
    replies: str | tuple[str, ...] = "generate"  # or "keep", or the folders of other runs
    token_budget: int = 300_000
    max_new_tokens: int = 160
    max_length: int = 1024
    temperatures: tuple[float, ...] = (0.0, 0.7)
    held_out: int = 64
    shard_size: int = 128
    batch_size: int = 128
    cache_gb: float = 4.0
    feature_cache_gb: float = 8.0
    template_args: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    overlong: Literal["cut", "drop"] = "cut"
    max_unusable: float = 0.25
    features: Literal["local", "endpoint"] = "local"
    features_dir: str | None = None  # the folder in which vLLM's connector leaves the hidden states
    features_layers: tuple[int, ...] = ()  # the layers that a server on another machine extracts
    features_ahead_gb: float = 2.0
    engine: Literal["vllm"] | None = None
    engine_path: str | None = None
    engine_args: str | None = None
    endpoint: str | tuple[str, ...] | None = None
    endpoint_model: str | None = None
    endpoint_api: EndpointApi = "auto"
    endpoint_key_env: str | None = None  # the environment variable that holds the API key; None sends no key
    endpoint_concurrency: int = 16
    endpoint_timeout: float = 60.0
    endpoint_attempts: int = 10
    endpoint_wait: float = 900.0  # seconds, for a server that is down to come back
    endpoint_probe: bool = True

    def __post_init__(self) -> None:
        require_at_least(1, "data.", self, "token_budget", "held_out", "shard_size", "batch_size")
        require_at_least(2, "data.", self, "max_new_tokens")
        require_at_least(8, "data.", self, "max_length")
        require_at_least(0, "data.", self, "feature_cache_gb")
        require(0 < self.cache_gb < math.inf, f"data.cache_gb must be above 0, not {self.cache_gb}.")
        require(
            self.temperatures and all(0 <= temperature <= 100 for temperature in self.temperatures),
            f"data.temperatures must list numbers from 0 to 100, not {list(self.temperatures)}.",
        )
        require(
            self.sources or self.replies != "keep",
            "data.replies=keep trains on the replies in your files. Name them in data.sources.",
        )
        require(self.replies, "data.replies is empty. Use generate, keep, or the folders of other runs.")
        require(0 <= self.max_unusable <= 1, f"data.max_unusable is a share from 0 to 1, not {self.max_unusable}.")
        for spec in self.sources:
            Source.of(spec)
        require_at_least(1, "data.", self, "endpoint_concurrency", "endpoint_attempts")
        require(self.endpoint_timeout > 0, f"data.endpoint_timeout must be above 0, not {self.endpoint_timeout}.")
        require_at_least(0, "data.", self, "endpoint_wait", "features_ahead_gb")
        for url in self.endpoints:
            check_address(url, self.endpoint_key_env)
        self._check_servers()

    def _check_servers(self) -> None:
        require(
            not (self.engine and self.endpoints),
            "data.engine starts vLLM, and data.endpoint names a server of your own. Set one of them to null.",
        )
        require(
            self.replies == "generate" or self.serves_features or not self.has_server,
            f"data.{'engine' if self.engine else 'endpoint'} writes the replies, so data.replies must be generate. "
            "For the features of existing replies, add data.features=endpoint.",
        )
        require(
            self.has_server or not self.serves_features,
            "data.features=endpoint needs a server. Add data.engine=vllm, or name your own vLLM in data.endpoint.",
        )
        require(
            self.features_dir or not (self.serves_features and self.endpoints),
            "data.features=endpoint reads the server's files. Name its shared_storage_path in data.features_dir.",
        )
        require(
            not self.runs_in_vllm or self.endpoint_api in ("auto", "vllm"),
            f"Only vLLM gives features, so data.endpoint_api cannot be {self.endpoint_api}. Remove it.",
        )
        for word in self.engine_arguments:
            option = word.partition("=")[0].replace("_", "-")
            require(
                option not in _OWN_ENGINE_OPTIONS,
                f"data.engine_args cannot hold {option}: the run starts vLLM on loopback, with a key of its own, "
                "and with the connector if it needs one. Remove it.",
            )

    @property
    def endpoints(self) -> list[str]:
        """The URLs that `endpoint` names: as a list, or with commas between them."""
        urls = self.endpoint.split(",") if isinstance(self.endpoint, str) else self.endpoint or ()
        return list(dict.fromkeys(filter(None, map(str.strip, urls))))

    @property
    def engine_arguments(self) -> list[str]:
        try:
            return shlex.split(self.engine_args or "")
        except ValueError as error:
            raise InputError(f"data.engine_args is not a command line: {error}.") from None

    @property
    def has_server(self) -> bool:
        return bool(self.engine or self.endpoints)

    @property
    def serves_features(self) -> bool:
        """If so, no process of the run holds the target's layers."""
        return self.features == "endpoint"

    @property
    def runs_in_vllm(self) -> bool:
        """Whether the servers are known to be vLLM. They then write the prompts too, and not only the replies."""
        return bool(self.engine) or self.serves_features

    def chat_arguments(self) -> dict[str, Any]:
        """The template arguments. They include the text of `chat_template`, so that a head needs no template file."""
        arguments, prefix = dict(self.template_args), f"{PROCESSOR_KWARGS}."
        for name in [name for name in arguments if name.startswith(prefix)]:  # as a command line sets one of them
            earlier = arguments.get(PROCESSOR_KWARGS, {})
            require(isinstance(earlier, dict), f"{PROCESSOR_KWARGS} must hold the processor's options by name.")
            arguments[PROCESSOR_KWARGS] = {**earlier, name.removeprefix(prefix): arguments.pop(name)}
        if not self.chat_template:
            return arguments
        template = self.chat_template
        if "{{" not in template and "{%" not in template:
            template = _read_template(user_path(template))
        require(
            len(template) <= MAX_TEMPLATE_CHARACTERS and is_valid_text(template) and "messages" in template,
            "The chat template must be Jinja text that reads `messages`, "
            f"in at most {MAX_TEMPLATE_CHARACTERS:,} characters.",
        )
        return {**arguments, "chat_template": template}

    @property
    def borrows_replies(self) -> bool:
        return self.replies not in ("generate", "keep")

    @property
    def borrowed_runs(self) -> list[Path]:
        """The folders that `replies` names: as a list, or with commas between them."""
        names = self.replies
        if isinstance(names, str):
            names = (names,) if os.path.exists(names) else tuple(names.split(","))  # noqa: PTH110 (it never raises)
        return [user_path(name.strip()) for name in names]

    @property
    def fewest_prompts(self) -> int:
        """The number of prompts that meet the token budget if each gets one reply of the maximum length."""
        return math.ceil(self.token_budget / self.max_new_tokens)

    @property
    def prompts_per_shard(self) -> int:
        return min(self.shard_size, self.fewest_prompts)

    @property
    def held_out_prompts(self) -> int:
        """`held_out`, but fewer for a small budget, so that a quick trial stays quick."""
        return min(self.held_out, max(self.fewest_prompts // 4, 4))


# They say where the target runs. So they may change in the middle of a run, and are no part of a published recipe.
SERVER_KEYS = tuple(
    each.name for each in fields(DataSettings) if each.name.startswith(("endpoint", "engine", "features"))
)


def _read_template(path: Path) -> str:
    """A file that exceeds the limit is truncated, to a length that still exceeds it."""
    try:
        require(path.is_file(), f"The chat template {path} does not exist, or is not a file. Check the path.")
        with path.open("rb") as stream:
            encoding = detect_encoding(stream)
        with decoded(path.open("rb"), encoding) as file:
            return file.read(MAX_TEMPLATE_CHARACTERS + 2).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"Cannot read the chat template {path}: {error.strerror}.") from error
