"""vLLM's hidden-state connector: the flags that turn it on, the layers that a server extracts, and its files.

The connector answers each request with the path of a safetensors file, which it writes after the answer, under a lock.
The file holds `token_ids` [T] and `hidden_states` [T, layers, H], in rising order of layers. The client deletes it.
"""

import asyncio
import fcntl
import json
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
from safetensors import SafetensorError, safe_open

from drafthead.model.target import Features
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.http_client import HttpClient, RequestFailed

_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_LAYERS_IN_COMMAND = re.compile(rf"{_LAYERS_KEY}[^\d\[]*\[?([\d,\s]+)")
_POLL_SECONDS = 0.005
_LATE_SECONDS = 5.0  # a network file system may show a new file this late


def connector_flags(layers: Collection[int], folder: str) -> list[str]:
    draft = {"hf_config": {_LAYERS_KEY: sorted(layers)}}
    speculative = {"method": "extract_hidden_states", "num_speculative_tokens": 1, "draft_model_config": draft}
    transfer = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    transfer_config = {**transfer, "kv_connector_extra_config": {"shared_storage_path": folder}}
    configs = ["--speculative-config", json.dumps(speculative), "--kv-transfer-config", json.dumps(transfer_config)]
    return ["--no-enable-chunked-prefill", *configs]


def layers_in_command_line(client: HttpClient) -> list[int] | None:
    """The layers that a server on this machine was started with. Neither its answers nor its files name them."""
    port = urlsplit(client.root).port
    for process in psutil.process_iter(["cmdline"]) if client.is_loopback else ():
        if found := _LAYERS_IN_COMMAND.findall(" ".join(process.info["cmdline"] or ())):
            with suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets):
                    return sorted(set(map(int, re.findall(r"\d+", found[-1]))))
    return None


class ConnectorFiles:
    """The files in a storage folder. Nothing outside it is ever opened, whatever path a server names.

    A file is deleted only if it holds the tokens of our own request, or carries our `request_id` in its name.
    """

    def __init__(self, folder: Path, request_id: str) -> None:
        self.folder, self.request_id = folder.resolve(), request_id

    async def take(
        self, response: Any, tokens: Sequence[int], columns: Mapping[int, int], shape: list[int]
    ) -> Features:
        """Read and delete a response's file. `columns` places each wanted layer in a token's states of `shape`."""
        transfer = response.get("kv_transfer_params")
        named = transfer.get("hidden_states_path") if isinstance(transfer, dict) else None
        if not isinstance(named, str):
            raise InputError("gives no hidden states")
        # A server in a container, or one that was given a relative path, knows the folder by another name.
        candidates = [Path(os.path.realpath(each)) for each in (named, self.folder / Path(named).name)]
        inside = [path for path in candidates if path.is_relative_to(self.folder) and path.suffix == ".safetensors"]
        path, deadline = next(iter(inside), None), time.monotonic() + _LATE_SECONDS
        while path and ((is_locked := _is_locked(path)) or not path.is_file()):
            if is_locked:
                deadline = time.monotonic() + _LATE_SECONDS
            elif time.monotonic() > deadline:
                path = None
            await asyncio.sleep(_POLL_SECONDS)
        if path is None and candidates[0] in inside:  # the server died before it had written the file
            raise RequestFailed("an answer whose file of hidden states never came")
        require(path, f"writes its hidden states to {named[:300]!r}, outside data.features_dir ({self.folder})")
        assert path
        return await asyncio.to_thread(_read_and_delete, path, tokens, columns, shape)

    def sweep(self) -> None:
        """Delete the files of requests that were cancelled, or whose client or server was killed."""
        deadline = time.monotonic() + _LATE_SECONDS
        for found in list(self.folder.glob(f"*{self.request_id}*.safetensors*")):
            path = found.with_name(found.name.removesuffix(".lock"))
            with suppress(OSError):
                while _is_locked(path) and time.monotonic() < deadline:  # the server writes for aborted requests too
                    time.sleep(_POLL_SECONDS)
                _delete(path)


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _is_locked(path: Path) -> bool:
    try:
        descriptor = os.open(_lock_of(path), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    _lock_of(path).unlink(missing_ok=True)


def _read_and_delete(path: Path, tokens: Sequence[int], columns: Mapping[int, int], shape: list[int]) -> Features:
    require(
        (os.access(path, os.R_OK) and os.access(path.parent, os.W_OK)) or not path.exists(),
        f"writes files that this user cannot read and delete, such as {path}. Run both as the same user",
    )
    try:
        with safe_open(path, "pt") as file:
            if file.get_tensor("token_ids").tolist() != list(tokens):
                raise RequestFailed("hidden states of other tokens")
            states = file.get_tensor("hidden_states")
    except (SafetensorError, FileNotFoundError, RuntimeError):  # an engine's folder is deleted when it dies
        raise RequestFailed("a damaged or missing file of hidden states") from None
    try:
        require(
            list(states.shape) == [len(tokens), *shape],
            f"gives hidden states of shape {list(states.shape[1:])} for each token, where {shape[0]} layers of width "
            f"{shape[1]} were expected",
        )
        return {layer: states[:, column].clone() for layer, column in columns.items()}  # the file is memory-mapped
    finally:
        del states
        _delete(path)
