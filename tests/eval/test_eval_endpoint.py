"""`eval --endpoint`, against stand-ins and our own server, on loopback."""

import json
import socket
import threading
from collections import Counter

import pytest
from helpers import loopback, serving
from helpers.common import EVAL_ROWS as ROWS

from drafthead.eval.endpoint.metrics import (
    acceptance_metrics,
    concurrency_metrics,
    counts_between,
    parse_counters,
    response_counts,
)

pytestmark = pytest.mark.usefixtures("no_plots")


class StandIn:
    """Every reply has 11 tokens. If it `drafts`, those took 4 rounds that accepted 6 of 12 drafts."""

    def __init__(self, drafts):
        self.drafts, self.bodies, self.keys, self.fail_at = drafts, [], set(), None
        self.together, self.owner = threading.Barrier(1), None

    def __call__(self, request, body):
        if request.command == "GET":
            return (
                200,
                self._metrics()
                if request.path == "/metrics"
                else {"data": [{"id": "/home/someone/m.gguf", "owned_by": self.owner}]},
                {},
            )
        self.keys.add(key := request.headers["Authorization"])
        if self.fail_at and self.fail_at[0] == len(self.bodies):
            return self.fail_at[1], f"no, {key}", {}
        self.bodies.append(json.loads(body))
        self.together.wait(timeout=30)
        message = {"role": "assistant", "content": f"drafts: {self.drafts}"}
        return 200, {"choices": [{"message": message}], "usage": {"completion_tokens": 11}}, {}

    def _metrics(self):
        counts = {"drafts_total": 4, "draft_tokens_total": 12, "accepted_tokens_total": 6}
        counts |= {f'accepted_tokens_per_pos_total{{position="{at}"}}': count for at, count in enumerate((3, 2, 1))}
        lines = [f"vllm:spec_decode_num_{name} {100.0 + each * len(self.bodies)}\n" for name, each in counts.items()]
        return "".join(lines).encode() * self.drafts


@pytest.fixture
def servers():
    head, baseline = StandIn(drafts=True), StandIn(drafts=False)
    with loopback.serving(head) as head.url, loopback.serving(baseline) as baseline.url:
        yield head, baseline


@pytest.fixture
def measure(cli, servers, jsonl, tmp_path):
    urls = ["--endpoint", servers[0].url, "--baseline-endpoint", f"{servers[1].url}/v1/"]
    return lambda *options, rows=ROWS: cli("eval", "--data", jsonl(rows), "--out", tmp_path / "out", *urls, *options)


def test_a_key_for_another_service_is_not_sent(measure, servers, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "planted-key")
    assert measure("--turns", 1).status == 0 and servers[0].keys == servers[1].keys == {None}


def test_both_servers_get_the_same_requests_and_the_counters_are_read(cli, measure, servers, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTHEAD_ENDPOINT_KEY", "planted-key")
    outcome = measure("--concurrency", "1,2", "--temperature", 0.5, "--fail-under", 2.5)
    assert outcome.status == 0, outcome
    head, baseline = (sorted(map(json.dumps, server.bodies)) for server in servers)
    assert head == baseline and len(head) == 3 + 2 * 10  # with the warm-ups
    assert servers[0].bodies[-1]["messages"][1]["content"] == "drafts: False"
    assert servers[0].keys == {"Bearer planted-key"}
    row = json.loads((tmp_path / "out" / "report.json").read_text())["workloads"]["rows"]
    assert (row["prompts"], row["tokens"], row["rounds"], row["acceptance_length"]) == (5, 100, 40, 2.5)
    assert row["acceptance_by_position"] == [0.75, 0.5, 0.25] and row["differing_replies"] == 10
    assert [(each["concurrency"], each["head"]["drafted_tokens"]) for each in row["by_concurrency"]] == [
        (1, 120),
        (2, 120),
    ]
    written = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert not any(private in written for private in ("planted-key", "127.0.0.1", "someone", "the cat"))
    (same,) = json.loads(cli("compare", tmp_path / "out", tmp_path / "out", "--json").out)["comparisons"]
    assert same["workloads"]["rows"]["speedup"]["difference_interval"] == [0, 0]
    assert same["workloads"]["rows"]["acceptance_length"]["value"] == 2.5


def test_a_server_gets_a_logged_requests_own_settings_and_no_verdict_from_one_prompt(measure, servers):
    outcome = measure(rows=[{"request": {"input": "a", "temperature": 0.5, "max_tokens": 7}}, "not JSON"])
    assert [servers[0].bodies[-1][key] for key in ("temperature", "max_tokens")] == [0.5, 7]
    assert "before you deploy it in this engine at a concurrency of 1: on 1 prompt that was left" in " ".join(
        outcome.out.split()
    )


@pytest.mark.parametrize(("owner", "top_k"), [("vllm", -1), ("sglang", -1), ("llamacpp", 0), ("openai", None)])
def test_filters_are_turned_off_only_in_servers_that_know_them(owner, top_k, measure, servers):
    servers[0].owner = owner
    assert measure("--temperature", 0.5, rows=ROWS[:1]).status == 0
    body = servers[0].bodies[-1]
    assert body.get("top_k") == top_k and body.get("return_spec_tokens_details", False) == (owner == "sglang")
    assert [body.get(key) for key in ("min_p", "presence_penalty")] == [None if top_k is None else 0] * 2
    assert measure("--temperature", 0.5, "--top-k", 7, rows=ROWS[:1]).status == 0
    assert servers[0].bodies[-1]["top_k"] == 7


def test_our_own_servers_counters_give_the_metrics_of_a_local_evaluation(cli, evaluate, target, jsonl, tmp_path):
    data = jsonl([{"prompt": "a" * length} for length in range(1, 9)])
    options = ["--data", data, "--max-new-tokens", 40]
    local = evaluate(*options, "--drafter", "ngram", "--nodes", 4, "--no-timing", "--longest-chain", 0)["overall"]
    with serving.serving(target, ["ngram"], nodes=4) as served:
        outcome = cli("eval", *options, "--endpoint", f"http://127.0.0.1:{served.port}", "--out", tmp_path / "served")
    assert outcome.status == 0, outcome
    remote = json.loads((tmp_path / "served" / "report.json").read_text())["overall"]
    assert all(remote[key] == local[key] for key in ("tokens", "rounds", "acceptance_by_position"))
    assert remote["by_concurrency"][0]["head"]["engine_acceptance_length"] == pytest.approx(local["acceptance_length"])
    assert remote["acceptance_length"] > 1 and remote["speedup"] is None


def test_requests_really_go_out_together(measure, servers):
    for server in servers:
        server.together = threading.Barrier(4)
    assert measure("--concurrency", 4, rows=ROWS[:4]).status == 0


def test_a_failure_is_named_and_finished_requests_are_kept(measure, servers, monkeypatch):
    monkeypatch.setenv("DRAFTHEAD_ENDPOINT_KEY", "planted-key")
    servers[0].fail_at = (5, 503)  # after the warm-up and a batch of four
    failed = measure("--turns", 1, "--concurrency", "1,2")
    assert failed.status == 1 and "line 5" in failed.err and "503" in failed.err and "planted-key" not in failed.err
    servers[0].fail_at = None
    assert measure("--turns", 1).status == 0 and len(servers[0].bodies) == 5 + 2
    servers[0].fail_at = (7, 401)
    measure().refused("DRAFTHEAD_ENDPOINT_KEY")
    servers[0].fail_at = (8, 400)
    measure().refused("line 1", "400")


def test_bad_endpoints_are_refused(measure):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        measure("--endpoint", f"http://127.0.0.1:{unused.getsockname()[1]}").refused("Cannot reach")
    measure("--endpoint", "localhost:8000").refused("http")
    measure("--concurrency", "1,many").refused("--concurrency")
    measure("--drafter", "ngram").refused("--drafter")
    measure("--fail-under", "acceptance_rate=0.5").refused("acceptance_rate")


def test_throughput_and_latency_worked_out_by_hand():
    def arm(latencies, seconds):
        answers = [
            {"id": str(n), "tokens": 10, "seconds": s, "message": {"content": ""}} for n, s in enumerate(latencies)
        ]
        return {"answers": answers, "seconds": seconds, "counts": {}}

    level = concurrency_metrics([{"head": arm(range(1, 22), 30), "baseline": arm(range(2, 44, 2), 45)}], concurrency=8)
    head = level["head"]
    assert (head["tokens_per_second"], head["median_latency_seconds"], head["p95_latency_seconds"]) == (7, 11, 20)
    assert [level["speedup"], level["request_speedup"], *level["request_speedup_interval"]] == pytest.approx(
        [1.5, 2, 2, 2]
    )
    assert head["acceptance_length"] is None


def test_each_engines_account_of_its_drafts():
    replicas = "".join(f'vllm:spec_decode_num_drafts_total{{engine="{n}",model="a b"}} 1.5e1\n' for n in range(2))
    assert parse_counters(f"# TYPE vllm:spec_decode_num_drafts_total counter\n{replicas}") == {"rounds": 30}
    assert parse_counters("<html>\n<p>No such page</p>\n# TYPE x\n") == {}
    assert counts_between({}, parse_counters(replicas)) == {}
    assert acceptance_metrics(Counter(rounds=50, drafted=150, accepted=75), 10, 1)["acceptance_length"] == 2.5
    gauge = counts_between({"gauge": 9}, parse_counters('sglang:spec_accept_length{model_name="m"} 2.75\n'))
    assert acceptance_metrics(Counter(gauge), 100, 1)["acceptance_length"] == 2.75
    timings = response_counts({"usage": {}, "timings": {"draft_n": 9, "draft_n_accepted": 4}})
    details = {"accepted_prediction_tokens": 4, "rejected_prediction_tokens": 5}
    assert (
        timings == response_counts({"usage": {"completion_tokens_details": details}}) == {"drafted": 9, "accepted": 4}
    )
    assert acceptance_metrics(Counter(timings), 10, 1)["acceptance_length"] == 10 / 6


def test_drafts_past_a_replys_end_do_not_count():
    """Two replies of 10 tokens after the first took 4 rounds each, and their last rounds accepted 3 drafts too many."""
    metrics = acceptance_metrics(Counter(rounds=8, drafted=24, accepted=15), tokens=20, requests=2)
    assert (metrics["rounds"], metrics["acceptance_length"], metrics["engine_acceptance_length"]) == (8, 2.5, 2.875)


def test_sglangs_exact_counts_win_over_its_gauge():
    details = {"spec_verify_ct": 4, "spec_num_proposed_drafts": 12, "spec_num_correct_drafts": 6}
    details["spec_correct_drafts_histogram"] = [1, 1, 1, 1]
    counts = response_counts({"usage": {}, "sglext": {"spec_tokens_details": details}})
    metrics = acceptance_metrics(Counter(counts | {"gauge": 9, "gauge readings": 1}), tokens=10, requests=1)
    assert (metrics["acceptance_length"], metrics["acceptance_by_position"]) == (2.5, [0.75, 0.5, 0.25])
