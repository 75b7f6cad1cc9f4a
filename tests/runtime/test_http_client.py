"""The shared HTTP client. Its retries are tested with reply generation, and its timing with `eval --endpoint`."""

from contextlib import closing

import pytest
from helpers.loopback import serving

from drafthead.runtime import http_client
from drafthead.runtime.http_client import HttpClient, RequestFailed, api_root, retry_after


def test_a_url_may_be_the_host_the_root_or_a_route():
    spellings = ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/completions"]
    assert {api_root(f"http://host:8000{path}") for path in spellings} == {"http://host:8000/v1"}


def test_a_retry_after_that_is_missing_malformed_or_past_asks_for_no_wait():
    headers = ["", "soon", "-3", "Wed, 21 Oct 2015 07:28:00 GMT"]
    assert [retry_after({"Retry-After": header}) for header in [*headers, "1.5"]] == [0, 0, 0, 0, 1.5]


def test_an_oversized_response_fails(monkeypatch):
    monkeypatch.setattr(http_client, "MAX_RESPONSE_BYTES", 100)
    with serving(lambda request, _: (200, b"x" * int(request.path[1:]), {})) as url, closing(HttpClient(url)) as client:
        assert client.run(client.request(f"{url}/100")).text == "x" * 100
        with pytest.raises(RequestFailed, match="over"):
            client.run(client.request(f"{url}/101"))
