"""The same requests to a user's server with a head and to one without, in turns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from drafthead.data.conversation import Conversation, History, requests_by_turn
from drafthead.data.endpoint.apis import wire_message
from drafthead.eval.asking import turn_seed
from drafthead.eval.endpoint.figures import BASELINE, HEAD, RequestBatch, common_figures, level_figures, prompt_sums
from drafthead.eval.endpoint.server import TimedEndpoint, TimedRequest
from drafthead.eval.journal import Journal
from drafthead.eval.metrics import COUNTS
from drafthead.eval.report import REPORT_FORMAT, Report, write_report
from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import Workloads, fingerprints
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import Progress, warn

_REQUESTS_PER_SLOT = 4  # in a wave, so that the server is full for most of it
_WARM_UP = "Count from one to ten."
_SETTINGS = ("limit", "turns", "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@contextmanager
def connect(url: str, baseline_url: str | None, model: str | None) -> Iterator[dict[str, TimedEndpoint]]:
    with ExitStack() as held:
        servers = {HEAD: held.enter_context(closing(TimedEndpoint(url, "--endpoint", model)))}
        if baseline_url is not None:
            servers[BASELINE] = held.enter_context(closing(TimedEndpoint(baseline_url, "--baseline-endpoint", model)))
        yield servers


class EndpointEvaluation:
    def __init__(
        self, servers: Mapping[str, TimedEndpoint], settings: EvalSettings, seed: int, template_args: Mapping[str, Any]
    ) -> None:
        self._servers, self._settings, self._seed, self._template_args = servers, settings, seed, template_args
        self._order = list(servers)

    def run(self, workloads: Workloads, concurrencies: Sequence[int], folder: Path) -> Report:
        described = self._describe(workloads, concurrencies)
        roots = [server.root for server in self._servers.values()]
        journal = Journal(folder, digest(described | {"concurrency": None}, roots))
        keys: dict[tuple[str, int], list[str]] = {}
        for name, rows in workloads.items():
            if len(rows) < max(concurrencies):
                warn(f"{name} has {len(rows):,} prompts, too few to keep {max(concurrencies):,} requests going.")
        with Progress("Requesting", len(concurrencies) * sum(map(len, workloads.values())), "prompts") as progress:
            for concurrency in concurrencies:
                self._warm_up(workloads, concurrency)
                size = concurrency * _REQUESTS_PER_SLOT
                for name, rows in workloads.items():
                    for start in range(0, len(rows), size):
                        key, batch = f"{concurrency}/{name}/{start}", rows[start : start + size]
                        keys.setdefault((name, concurrency), []).append(key)
                        if key in journal.earlier:
                            progress.skip(len(batch))
                        else:
                            journal.add(key, self._converse(batch, concurrency))
                            progress.advance(len(batch))
        entries = journal.of_all_workers()

        def figures(names: Sequence[str]) -> dict[str, Any]:
            levels = [
                level_figures([wave for name in names for key in keys[name, level] for wave in entries[key]], level)
                for level in concurrencies
            ]
            return common_figures(levels[0], sum(len(workloads[name]) for name in names)) | {"by_concurrency": levels}

        def with_prompts(name: str) -> dict[str, Any]:
            """One at a time, requests add up to the throughput, so `compare` can pair them."""
            sums = prompt_sums([wave for key in keys.get((name, 1), ()) for wave in entries[key]])
            counts = {prompt: dict(zip(COUNTS, row.tolist(), strict=True)) for prompt, row in sums.items()}
            return figures([name]) | {"by_prompt": counts or None}

        report: Report = {"format": REPORT_FORMAT, "prompts_from": "files", "settings": described}
        report["environment"] = {"versions": {"drafthead": version("drafthead")}}
        report |= {"overall": figures(list(workloads)), "workloads": {name: with_prompts(name) for name in workloads}}
        write_report(report, folder)
        journal.discard()
        return report

    def _describe(self, workloads: Workloads, concurrencies: Sequence[int]) -> dict[str, Any]:
        """No URL, and of a model that is served under its path only the file's name."""
        return {
            "models": {arm: server.model and PurePath(server.model).name for arm, server in self._servers.items()},
            "concurrency": list(concurrencies),
            **{key: getattr(self._settings, key) for key in _SETTINGS},
            "stop": list(self._settings.stop),
            "seed": self._seed,
            "template_args": dict(self._template_args),
            "data": fingerprints(workloads, by=None),
        }

    def _warm_up(self, workloads: Workloads, concurrency: int) -> None:
        """With a prompt of its own, which leaves none of the workloads' in a prefix cache."""
        is_chat = any(row.kind != "completion" for rows in workloads.values() for row in rows)
        prompt = {"messages": [{"role": "user", "content": _WARM_UP}]} if is_chat else {"prompt": _WARM_UP}
        for server in self._servers.values():
            server.ask_all([TimedRequest("The warm-up", {**prompt, "max_tokens": 8})] * concurrency, concurrency)

    def _converse(self, conversations: Sequence[Conversation], concurrency: int) -> list[RequestBatch]:
        """A wave for each turn. Both servers get one history: the baseline's replies, where there is a baseline."""
        waves = []
        for requests in requests_by_turn([History(each) for each in conversations], self._request):
            self._order.reverse()
            wave: RequestBatch = {}
            for arm in self._order:
                answers, seconds, counts = self._servers[arm].ask_all(list(requests.values()), concurrency)
                kept = [
                    asdict(answer) | {"id": history.conversation.id}
                    for answer, history in zip(answers, requests, strict=True)
                ]
                wave[arm] = {"answers": kept, "seconds": seconds, "counts": counts}
            for history, answer in zip(requests, wave[BASELINE if BASELINE in wave else HEAD]["answers"], strict=True):
                history.add_reply(answer["message"])
            waves.append(wave)
        return waves

    def _request(self, history: History) -> TimedRequest:
        row, turn, messages = history.conversation, history.turn, history.messages
        settings = self._settings
        body: dict[str, Any] = {"max_tokens": settings.max_new_tokens, "temperature": settings.temperature}
        # What is off is left out, since not every server knows it.
        options = {key: getattr(settings, key) for key in ("top_k", "min_p", "repetition_penalty", "stop")}
        if settings.temperature:
            body |= {"top_p": settings.top_p, "seed": turn_seed(self._seed, row, turn) % 2**31}
        if row.kind == "completion":
            body["prompt"] = messages[-1]["content"]
        else:
            body["messages"] = [wire_message(message) for message in messages]
            options |= {"tools": row.tools, "chat_template_kwargs": {**self._template_args, **row.template_args}}
        return TimedRequest(row.origin, body | {key: value for key, value in options.items() if value})
