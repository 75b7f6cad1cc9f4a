"""The servers of a run, which are the user's own or engines that it starts. It connects when a stage needs them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from drafthead.chat.chat import Chat
from drafthead.data.endpoint.connector import ConnectorFiles, layers_in_command_line
from drafthead.data.endpoint.pool import Server, ServerPool
from drafthead.data.endpoint.replies import ReplyEndpoint, open_endpoint, probe_requests, served_name
from drafthead.data.endpoint.vllm import Extraction, VllmEndpoint
from drafthead.model.device import pick_device
from drafthead.model.outer_layers import load_outer_layers
from drafthead.pipeline.engines import SERVED_NAME, EngineConfig, NodeEngines
from drafthead.runtime.errors import require
from drafthead.runtime.files import user_path
from drafthead.runtime.hashing import digest
from drafthead.runtime.http_client import HttpClient
from drafthead.runtime.progress import say

if TYPE_CHECKING:
    from drafthead.pipeline.context import RunContext

_MEMORY_SHARE = 0.9  # of a GPU, which is vLLM's own default


@dataclass(frozen=True)
class ServerNeeds:
    layers: Sequence[int]  # those whose features the heads and the loss read
    keeps_features: bool  # whether they come with the replies, to be stored
    has_long_replies: bool  # whether writing them takes many times as long as starting an engine
    max_length: int  # of a text whose features are wanted
    training_share: float  # of a GPU's usable memory


class _Addresses(NamedTuple):
    clients: list[tuple[str, str]]  # the URL and the key of each engine
    storage: Path


class RunServers:
    """All ranks must call these methods together, apart from `close`."""

    def __init__(self, context: "RunContext", needs: Callable[[], ServerNeeds]) -> None:
        self._context, self._needs = context, needs
        self._endpoint: ReplyEndpoint | None = None
        self._cleanup = ExitStack()

    def for_replies(self) -> ReplyEndpoint:
        data = self._context.recipe.data
        if self._endpoint:
            return self._endpoint
        needs = self._needs() if data.serves_features else None
        # A server of the user's has the connector on whether or not we want its files, which must then be deleted.
        if not (data.engine and needs) or needs.keeps_features:
            return self._open(needs)
        if needs.has_long_replies:
            say("vLLM is first tried with its connector, so that a fault shows now and not after the replies.")
            self._open(needs)
            self.release()
        return self._open(None)

    def for_prompts(self) -> VllmEndpoint:
        endpoint = self.for_replies()
        assert isinstance(endpoint, VllmEndpoint)
        return endpoint

    def for_features(self) -> VllmEndpoint:
        if self._endpoint and not self._endpoint.has_features:
            self.release()
        endpoint = self._endpoint or self._open(self._needs())
        assert isinstance(endpoint, VllmEndpoint)
        return endpoint

    def release(self) -> None:
        """Stop the engines once no rank needs them, and return once their GPUs are free."""
        if self._endpoint:
            self._context.ranks.barrier()
            self.close()
            self._context.ranks.barrier()

    def close(self) -> None:
        self._endpoint = None
        self._cleanup.close()

    def _chat(self) -> Chat:
        return self._context.model_info.chat(self._context.recipe.data.chat_arguments())

    @property
    def _local_rank(self) -> int:
        """Among the ranks that use the same servers."""
        layout, ranks = self._context.layout, self._context.ranks
        return ranks.rank % (layout.trainers if layout else ranks.world_size)

    def _open(self, needs: ServerNeeds | None) -> ReplyEndpoint:
        """With `needs`, the servers give features too."""
        context, data, ranks = self._context, self._context.recipe.data, self._context.ranks
        # These are loaded first, since a checkpoint that they cannot be read from should not wait for an engine.
        outer = needs and load_outer_layers(context.model_info, context.dtype, ranks.device)
        engines, folder = None, user_path(data.features_dir or "")
        if data.engine:
            engines, (addresses, folder) = self._start_engines(needs)
            clients = [HttpClient(url, key=key) for url, key in addresses]
        else:
            clients = [HttpClient(url, data.endpoint_key_env) for url in data.endpoints]
        extraction = None
        if needs and outer:
            files = self._files(folder)
            extraction = Extraction(files, needs.layers, lambda server: self._layers_of(server, needs), outer)
        pool = ServerPool(clients, data, max(data.endpoint_concurrency // ranks.dp_size, 1))
        self._cleanup.callback(pool.close)
        if engines:
            engines.on_failure = lambda error: setattr(pool, "failure", error)
            pool.on_stall = engines.mark_stalled
        if data.runs_in_vllm:
            self._endpoint = self._open_vllm(pool, extraction)
            if data.engine and needs:
                self._endpoint.max_length = needs.max_length
        else:
            self._endpoint = open_endpoint(pool, data, context.model_info, self._chat(), lambda: context.target, ranks)
        return self._endpoint

    def _open_vllm(self, pool: ServerPool, extraction: Extraction | None) -> VllmEndpoint:
        context, data, ranks = self._context, self._context.recipe.data, self._context.ranks
        model_info = context.model_info
        model = SERVED_NAME if data.engine else ranks.on_main_process(lambda: served_name(pool, data, model_info.name))
        endpoint = VllmEndpoint(pool, model, model_info, extraction)
        for server in pool.servers:
            server.has_responded = True
        if extraction and not self._local_rank:
            probes = probe_requests(self._chat(), model_info)
            share = min(endpoint.check(server, probes) for server in pool.servers)
            say(
                f"Features come from vLLM, for the layers {list(extraction.layers)}. "
                f"Its last hidden state gives {share:.0%} of its own greedy tokens."
            )
        endpoint.samples_rightly = all(ranks.all_gather(endpoint.samples_rightly))
        return endpoint

    def _files(self, folder: Path) -> ConnectorFiles:
        context, ranks = self._context, self._context.ranks
        require(
            folder.is_dir(), f"data.features_dir, {folder}, is not a folder. Name the server's shared_storage_path."
        )
        run = f"drafthead-{digest(str(context.output.resolve()))}-"
        ranks.on_main_process(ConnectorFiles(folder, run).sweep)  # what a killed run has left
        files = ConnectorFiles(folder, f"{run}{ranks.rank}r")
        self._cleanup.callback(files.sweep)
        return files

    def _layers_of(self, server: Server, needs: ServerNeeds) -> Sequence[int]:
        data = self._context.recipe.data
        if data.engine:
            return needs.layers
        return layers_in_command_line(server.client) or sorted(set(data.features_layers))

    def _start_engines(self, needs: ServerNeeds | None) -> tuple[NodeEngines | None, _Addresses]:
        """The first rank of each node starts that node's engines."""
        context, data, ranks, layout = (
            self._context,
            self._context.recipe.data,
            self._context.ranks,
            self._context.layout,
        )
        assert layout
        gpus, count, logs = layout.engine_gpus(bool(needs)), layout.engines(bool(needs)), context.output / "logs"
        _ = context.model_info.weight_files  # this refuses pickled weights, and downloads those that a node lacks
        engines = addresses = None
        if not self._local_rank:
            limit = data.max_length if data.max_length < context.model_info.context else None
            config = EngineConfig(
                gpus=gpus,
                layers=needs.layers if needs else (),
                max_length=needs.max_length if needs else limit,
                batch_size=data.batch_size,
                memory_share=_MEMORY_SHARE * (1 - needs.training_share if needs and not layout.serving else 1),
            )
            where = f", each on {layout.tp_size} GPUs" if layout.tp_size > 1 else ""
            say(f"Starting {f'{count} vLLM servers' if count > 1 else 'vLLM'}{where}. The logs are in {logs}.")
            device, node = pick_device(context.recipe.device), ranks.rank // layout.trainers
            engines = NodeEngines(config, data, context.model_info, context.dtype, device, logs, node)
            self._cleanup.callback(engines.stop)
            engines.start()
            addresses = _Addresses([(process.url, process.key) for process in engines.processes], engines.storage)
        own = ranks.all_gather(addresses)[ranks.rank - self._local_rank]
        assert own
        return engines, own
