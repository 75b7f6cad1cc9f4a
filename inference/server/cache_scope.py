"""Which requests may reuse each other's prefixes. A reused prefix shortens the time to the first token, so a client can
test whether another in its scope has sent some text.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from drafthead.inference.server.settings import ServerSettings
from drafthead.kernels.attention import PAGE_SIZE
from drafthead.runtime.hashing import digest

# A proxy sets one of these, and a browser sets the last. Either may be speaking for somebody else.
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via", "origin")
_SHARED = ""


@dataclass
class CacheScopes:
    settings: ServerSettings
    is_loopback: bool = False  # the server listens on a loopback address only

    @property
    def has_one_user(self) -> bool:
        return self.is_loopback and self.settings.api_key is None

    def scope_of(self, prompt_cache_key: str | None, header_names: Iterable[str]) -> Hashable:
        """A request that may share with no other gets a new scope, in which its own choices still share the prompt."""
        allowed = self.settings.prefix_caching
        if prompt_cache_key and allowed is not False:
            return digest(prompt_cache_key)  # the cache outlives the request, and the key may be long
        if allowed is None:
            allowed = self._is_own_user(header_names)
        return _SHARED if allowed else object()

    def reported_unit(self, header_names: Iterable[str]) -> int:
        """`usage` counts cached tokens in multiples of this.

        An exact count would let a client read another's prompt by guessing one token after another. With whole pages,
        it has to guess a page at once.
        """
        return 1 if self._is_own_user(header_names) else PAGE_SIZE

    def _is_own_user(self, header_names: Iterable[str]) -> bool:
        return self.has_one_user and not any(name.lower().startswith(_FORWARDING_HEADERS) for name in header_names)

    def describe(self) -> str:
        if self.settings.prefix_caching is False:
            return "Prefixes are not reused across requests."
        if self.settings.prefix_caching:
            return "Prefixes are reused across all requests."
        if self.has_one_user:
            return "Prefixes are reused across requests, except those that come through a proxy or a browser."
        return "Prefixes are reused only within a prompt_cache_key. --enable-prefix-caching shares them among all."
