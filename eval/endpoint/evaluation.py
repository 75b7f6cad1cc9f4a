"""Send the same requests to a server with a drafter and to one without, in alternating batches, and write a report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from pathlib import Path, PurePath
from typing import Any

from drafthead.data.conversation import Conversation, History, requests_by_turn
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


class EndpointEvaluation:
    def __init__(
        self, servers: Mapping[str, TimedEndpoint], settings: EvalSettings, seed: int, template_args: Mapping[str, Any]
    ) -> None:
        self._servers, self._settings, self._seed, self._template_args = servers, settings, seed, template_args
        self._order = list(servers)  # reversed for each batch, so that neither server always goes first

    def run(
        self, workloads: Workloads, skipped_rows: Mapping[str, int], concurrencies: Sequence[int], folder: Path
    ) -> Report:
        settings = self._report_settings(workloads, concurrencies)
        roots = [server.root for server in self._servers.values()]
        journal = Journal(folder, digest(settings | {"concurrency": None}, roots))
        results = self._measure(workloads, concurrencies, journal)

        def metrics(names: Sequence[str]) -> dict[str, Any]:
            """The metrics of the named workloads together. The summary is that of the lowest concurrency."""
            levels = [
                concurrency_metrics([result for name in names for result in results[name, concurrency]], concurrency)
                for concurrency in concurrencies
            ]
            prompts = [row.id for name in names for row in workloads[name]]
            return summary_metrics(levels[0], prompts) | {"by_concurrency": levels}

        def workload_metrics(name: str) -> dict[str, Any]:
            # `compare` pairs prompts, whose latencies add up to the total time only at a concurrency of 1.
            totals = prompt_totals(results[name, 1])
            by_prompt = {prompt: dict(zip(COUNTS, sums.tolist(), strict=True)) for prompt, sums in totals.items()}
            return metrics([name]) | {"by_prompt": by_prompt or None}

        report: Report = {"format": REPORT_FORMAT, "prompts_from": "files", "settings": settings}
        report["environment"] = {"versions": {"drafthead": VERSION}}
        report["overall"] = metrics(list(workloads))
        report["workloads"] = {name: workload_metrics(name) for name in workloads}
        report = finish_report(report, skipped_rows)
        write_report(report, folder)
        journal.discard()
        return report

    def _report_settings(self, workloads: Workloads, concurrencies: Sequence[int]) -> dict[str, Any]:
        """Reports get shared, so they hold no URL, and only the file name of a model that is served under its path."""
        return {
            "models": {role: server.model and PurePath(server.model).name for role, server in self._servers.items()},
            "concurrency": list(concurrencies),
            **{key: getattr(self._settings, key) for key in ("limit", "turns", "max_new_tokens", *SAMPLING_OPTIONS)},
            **reply_settings(workloads, self._settings),
            "stop": list(self._settings.stop),
            "seed": self._seed,
            "template_args": dict(self._template_args),
            "data": fingerprints(workloads, by=None),
        }

    def _measure(
        self, workloads: Workloads, concurrencies: Sequence[int], journal: Journal
    ) -> dict[tuple[str, int], list[BatchResult]]:
        """Time every batch that the journal does not hold yet. Returns all results, by workload and concurrency."""
        for name, conversations in workloads.items():
            if (prompts := len(conversations)) < max(concurrencies):
                warn(f"{name} has {prompts:,} prompts, too few to keep {max(concurrencies):,} requests going.")
        results: dict[tuple[str, int], list[BatchResult]] = defaultdict(list)
        with Progress("Requesting", len(concurrencies) * sum(map(len, workloads.values())), "prompts") as progress:
            for concurrency in concurrencies:
                self._warm_up(workloads, concurrency)
                size = concurrency * _BATCH_MULTIPLE
                for name, conversations in workloads.items():
                    for start in range(0, len(conversations), size):
                        key, batch = f"{concurrency}/{name}/{start}", conversations[start : start + size]
                        if turns := journal.earlier.get(key):
                            progress.skip(len(batch))
                        else:
                            turns = self._time_turns(batch, concurrency)
                            journal.add(key, turns)
                            progress.advance(len(batch))
                        results[name, concurrency] += turns
        return results

    def _warm_up(self, workloads: Workloads, concurrency: int) -> None:
        """The warm-up has a prompt of its own, so that it leaves no measured prompt in the server's prefix cache."""
        is_chat = any(each.kind != "completion" for conversations in workloads.values() for each in conversations)
        body = {"messages": [{"role": "user", "content": _WARM_UP_PROMPT}]} if is_chat else {"prompt": _WARM_UP_PROMPT}
        for server in self._servers.values():
            server.time_batch([TimedRequest("The warm-up", "", {**body, "max_tokens": 8})] * concurrency, concurrency)

    def _time_turns(self, conversations: Sequence[Conversation], concurrency: int) -> list[BatchResult]:
        """Time one batch for each turn. Both servers get the same history, with the baseline's replies if it exists."""
        results = []
        for requests in requests_by_turn([History(each) for each in conversations], self._request):
            self._order.reverse()
            result = {role: self._servers[role].time_batch([*requests.values()], concurrency) for role in self._order}
            for history, response in zip(requests, result.get(BASELINE, result[HEAD])["answers"], strict=True):
                history.add_reply(response["message"])
            results.append(result)
        return results

    def _request(self, history: History) -> TimedRequest:
        """Options that are off are left out of the request, since not every server knows all of them."""
        conversation, settings = history.conversation, self._settings
        params = settings.sampling_params(turn_seed(self._seed, conversation, history.turn), conversation.temperature)
        body: dict[str, Any] = {"max_tokens": settings.reply_limit(conversation.max_new_tokens)}
        body["temperature"] = params.temperature
        for option in fields(SamplingOptions):
            if (value := getattr(params, option.name)) != option.default:
                body[option.name] = value
        if params.temperature:
            body |= {"top_p": params.top_p, "seed": params.seed % 2**31}
        optional: dict[str, Any] = {"stop": settings.stop}
        if conversation.kind == "completion":
            body["prompt"] = history.messages[-1]["content"]
        else:
            body["messages"] = [openai_message(message) for message in history.messages]
            optional["tools"] = conversation.tools
            optional["chat_template_kwargs"] = {**self._template_args, **conversation.template_args}
        body |= {key: value for key, value in optional.items() if value}
        return TimedRequest(conversation.origin, conversation.id, body)
