"""Send the same requests to a server with a drafter and to one without, in alternating batches, and write a report."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from drafthead.chat.chat import Chat
from drafthead.chat.processor import PROCESSOR_KWARGS
from drafthead.data.conversation import Conversation, Dialogue, History, requests_by_turn
from drafthead.data.endpoint.apis import openai_message
from drafthead.eval.endpoint.client import TimedEndpoint, TimedRequest
from drafthead.eval.endpoint.metrics import (
    BASELINE,
    HEAD,
    BatchResult,
    concurrency_metrics,
    prompt_totals,
    summary_metrics,
)
from drafthead.eval.journal import Journal
from drafthead.eval.metrics import COUNTS
from drafthead.eval.report import REPORT_FORMAT, Report, finish_report, write_report
from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import Workloads, fingerprints, reply_settings, turn_seed
from drafthead.inference.options import SAMPLING_OPTIONS, SamplingOptions
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import Progress, warn
from drafthead.runtime.version import VERSION

_BATCH_MULTIPLE = 4  # a batch holds this many times the concurrency, so that the server is full for most of it
_WARM_UP_PROMPT = "Count from one to ten."
_WARM_UP_TOKENS = 24


class Batch(NamedTuple):
    concurrency: int
    workload: str
    start: int  # the index of its first conversation

    def journal_key(self, label: str) -> str:
        return "/".join(map(str, (label, *self) if label else self))


Results = dict[Batch, list[BatchResult]]  # one for each turn


@contextmanager
def connect(url: str, baseline_url: str | None, model: str | None) -> Iterator[dict[str, TimedEndpoint]]:
    """Yield the servers by role: HEAD, and BASELINE if there is a `baseline_url`."""
    with ExitStack() as stack:
        servers = {HEAD: stack.enter_context(closing(TimedEndpoint(url, "--endpoint")))}
        if baseline_url is not None:
            servers[BASELINE] = stack.enter_context(closing(TimedEndpoint(baseline_url, "--baseline-endpoint")))
        for server in servers.values():
            server.select_model(model)
        yield servers


@dataclass(frozen=True)
class EndpointEvaluation:
    workloads: Workloads
    settings: EvalSettings
    concurrencies: Sequence[int]
    seed: int
    template_args: Mapping[str, Any]
    chat: Chat | None = None  # for a server that lacks the target's chat template, and so gets prompts as token ids

    def __post_init__(self) -> None:
        for name, conversations in self.workloads.items():
            if (prompts := len(conversations)) < max(self.concurrencies):
                warn(f"{name} has {prompts:,} prompts, too few to keep {max(self.concurrencies):,} requests going.")

    def run(self, servers: Mapping[str, TimedEndpoint], skipped_rows: Mapping[str, int], folder: Path) -> Report:
        """Measure servers that are already up, and write the report."""
        settings = self.report_settings({role: server.model for role, server in servers.items()})
        roots = [server.root for server in servers.values()]
        journal = Journal(folder, digest(settings | {"concurrency": None}, roots))
        report = finish_report(self.report(self.measure(servers, journal), settings), skipped_rows)
        write_report(report, folder)
        journal.discard()
        return report

    def report_settings(self, models: Mapping[str, str | None]) -> dict[str, Any]:
        """Reports get shared, so they hold no URL, and only the file name of a model that is served under its path."""
        return {
            "models": {role: model and PurePath(model).name for role, model in models.items()},
            "concurrency": list(self.concurrencies),
            **{key: getattr(self.settings, key) for key in ("limit", "turns", "max_new_tokens", *SAMPLING_OPTIONS)},
            **reply_settings(self.workloads, self.settings),
            "stop": list(self.settings.stop),
            "seed": self.seed,
            "template_args": dict(self.template_args),
            "data": fingerprints(self.workloads, by=None),
        }

    def levels(self, results: Results, names: Collection[str] | None = None) -> list[dict[str, Any]]:
        """The `by_concurrency` of the named workloads together, or of all."""
        return [
            concurrency_metrics(_select(results, names or self.workloads, concurrency), concurrency)
            for concurrency in self.concurrencies
        ]

    def report(self, results: Results, settings: Mapping[str, Any]) -> Report:
        def metrics(names: Collection[str]) -> dict[str, Any]:
            """The summary is that of the lowest concurrency."""
            levels, prompts = self.levels(results, names), [row.id for name in names for row in self.workloads[name]]
            return summary_metrics(levels[0], prompts) | {"by_concurrency": levels}

        def workload_metrics(name: str) -> dict[str, Any]:
            # `compare` pairs prompts, whose latencies add up to the total time only at a concurrency of 1.
            totals = prompt_totals(_select(results, [name], 1))
            by_prompt = {prompt: dict(zip(COUNTS, sums.tolist(), strict=True)) for prompt, sums in totals.items()}
            return metrics([name]) | {"by_prompt": by_prompt or None}

        report: Report = {"format": REPORT_FORMAT, "prompts_from": "files", "settings": settings}
        report["environment"] = {"versions": {"drafthead": VERSION}}
        report["overall"] = metrics(self.workloads)
        report["workloads"] = {name: workload_metrics(name) for name in self.workloads}
        return report

    def is_finished(self, journal: Journal, label: str) -> bool:
        return all(batch.journal_key(label) in journal.earlier for batch, _ in self._batches())

    def measure(
        self, servers: Mapping[str, TimedEndpoint], journal: Journal, label: str = "", baseline: Results | None = None
    ) -> Results:
        """Time every batch that the journal does not hold under `label` yet, and return the results of all.

        `baseline` has the results of a server without the drafter that is no longer up.
        """
        results, order, warm = Results(), list(servers), None
        total = len(self.concurrencies) * sum(map(len, self.workloads.values()))
        with Progress("Requesting", total, "prompts") as progress:
            for batch, conversations in self._batches():
                if turns := journal.earlier.get(batch.journal_key(label)):
                    progress.skip(len(conversations))
                else:
                    if warm != batch.concurrency:
                        self._warm_up(servers, conversations[0], warm := batch.concurrency)
                    turns = []
                    for turn, requests in enumerate(
                        requests_by_turn(list(map(self._history, conversations)), self._request)
                    ):
                        order.reverse()  # so that neither server always goes first
                        timed = {role: servers[role].time_batch([*requests.values()], warm) for role in order}
                        turns.append((baseline[batch][turn] if baseline else {}) | timed)
                        _add_replies(requests, turns[-1])
                    journal.add(batch.journal_key(label), turns)
                    progress.advance(len(conversations))
                results[batch] = turns
        return results

    def _batches(self) -> Iterator[tuple[Batch, Sequence[Conversation]]]:
        for concurrency in self.concurrencies:
            size = concurrency * _BATCH_MULTIPLE
            for name, conversations in self.workloads.items():
                for start in range(0, len(conversations), size):
                    yield Batch(concurrency, name, start), conversations[start : start + size]

    def _warm_up(self, servers: Mapping[str, TimedEndpoint], like: Conversation, concurrency: int) -> None:
        """It samples as the measured requests do, since an engine may compile its sampler when it is first used.

        It has a prompt of its own, so that it leaves no measured prompt in the server's prefix cache.
        """
        body = {key: value for key, value in self._request(self._history(like)).body.items() if key != "tools"}
        body |= {"max_tokens": _WARM_UP_TOKENS}
        messages = [{"role": "user", "content": _WARM_UP_PROMPT}]
        body |= {"messages": messages} if "messages" in body else {"prompt": _WARM_UP_PROMPT}
        for server in servers.values():
            server.time_batch([TimedRequest("The warm-up", "", body)] * concurrency, concurrency)

    def _history(self, conversation: Conversation) -> History:
        return Dialogue(conversation, self.chat) if self.chat else History(conversation)

    def _request(self, history: History) -> TimedRequest:
        """Options that are off are left out of the request, since not every server knows all: see `in_dialect`."""
        conversation, settings = history.conversation, self.settings
        params = settings.sampling_params(turn_seed(self.seed, conversation, history.turn), conversation.temperature)
        body: dict[str, Any] = {"max_tokens": settings.reply_limit(conversation.max_new_tokens)}
        body["temperature"] = params.temperature
        for option in fields(SamplingOptions):
            if (value := getattr(params, option.name)) != option.default:
                body[option.name] = value
        if params.temperature:
            body |= {"top_p": params.top_p, "seed": params.seed % 2**31}
        optional: dict[str, Any] = {"stop": settings.stop}
        if isinstance(history, Dialogue):
            body["prompt"] = history.prompt()
        elif conversation.kind == "completion":
            body["prompt"] = history.messages[-1]["content"]
        else:
            body["messages"] = [openai_message(message) for message in history.messages]
            optional["tools"] = conversation.tools
            optional["chat_template_kwargs"] = {**self.template_args, **conversation.template_args}
            if (options := optional["chat_template_kwargs"].pop(PROCESSOR_KWARGS, None)) and conversation.images:
                body["mm_processor_kwargs"] = options  # vLLM's name for them
        body |= {key: value for key, value in optional.items() if value} | conversation.format_field
        return TimedRequest(conversation.origin, conversation.id, body)


def _add_replies(histories: Iterable[History], result: BatchResult) -> None:
    """Both servers get the same history, with the baseline's replies if there is one."""
    for history, response in zip(histories, result[BASELINE if BASELINE in result else HEAD]["answers"], strict=True):
        history.add_reply(response["message"])


def _select(results: Results, names: Collection[str], concurrency: int) -> list[BatchResult]:
    chosen = [batch for batch in results if batch.workload in names and batch.concurrency == concurrency]
    return [result for batch in chosen for result in results[batch]]
