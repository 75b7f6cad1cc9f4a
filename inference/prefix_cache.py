"""Prefix caching: a trie of the pages of earlier texts, from which a new sequence takes what it has in common.

A head's cache entry for a token is computed from the token after it as well. So a page is keyed by its tokens and one
more, and of a common prefix all tokens but the last are reused. The last would be run anyway, for its logits.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from drafthead.kernels.attention import PAGE_SIZE
from drafthead.model.pages import NULL_PAGE, PageAllocator
from drafthead.runtime.sequences import common_prefix_length

_KEY = attrgetter("key")


@dataclass(eq=False)
class _Node:
    scope: Hashable
    parent: "_Node | None" = None
    page: int = NULL_PAGE
    key: tuple[int, ...] = ()  # shorter than PAGE_SIZE + 1 if the page is not full
    drafter_tokens: int = 0  # how many of the page's tokens the drafter has read too
    children: list["_Node"] = field(default_factory=list)  # sorted by key

    def closest_child(self, key: tuple[int, ...]) -> tuple["_Node", int]:
        """The child whose key begins most like `key`, and the tokens in common. In sorted order it is a neighbour."""
        index = bisect_left(self.children, key, key=_KEY)
        neighbours = (
            (child, common_prefix_length(child.key, key)) for child in self.children[max(index - 1, 0) : index + 1]
        )
        return max(neighbours, key=lambda pair: pair[1], default=(self, 0))


class Match(NamedTuple):
    """What is cached of a text. If `tokens` ends inside the last page, that page must be copied and not shared."""

    pages: Sequence[int] = ()
    tokens: int = 0
    drafter_tokens: int = 0

    @property
    def full_pages(self) -> Sequence[int]:
        return self.pages[: self.tokens // PAGE_SIZE]


class PrefixCache:
    """Holds a reference to each of its pages. A page that no sequence uses is idle, and may be evicted."""

    def __init__(self, allocator: PageAllocator) -> None:
        self._allocator = allocator
        self._roots: dict[Hashable, _Node] = {}  # by scope; texts of different scopes share nothing
        self._nodes: dict[int, _Node] = {}  # by page
        self.idle: dict[int, None] = {}  # an ordered set of pages, the least recently used first

    def __contains__(self, page: int) -> bool:
        return page in self._nodes

    def match(self, scope: Hashable, text: Sequence[int]) -> Match:
        node, pages, tokens, drafter_tokens = self._roots.get(scope), list[int](), 0, 0
        while node and tokens == len(pages) * PAGE_SIZE:
            node, common = node.closest_child(tuple(text[tokens : tokens + PAGE_SIZE + 1]))
            if common < 2:
                break
            pages.append(node.page)
            if drafter_tokens == tokens:
                drafter_tokens += min(node.drafter_tokens, common - 1)
            tokens += common - 1
        return Match(pages, tokens, drafter_tokens)

    def insert(self, scope: Hashable, text: Sequence[int], pages: Sequence[int], drafter_tokens: int) -> None:
        """Add a sequence's `pages`, which hold all of `text` but the last token."""
        if len(text) < 2:
            return
        parent = self._roots.setdefault(scope, _Node(scope))
        for start, page in zip(range(0, len(text) - 1, PAGE_SIZE), pages, strict=False):
            key = tuple(text[start : start + PAGE_SIZE + 1])
            node, common = parent.closest_child(key)
            if common < len(key):
                node = self._add(parent, page, key)
            if node.page == page:
                node.drafter_tokens = max(node.drafter_tokens, min(drafter_tokens - start, len(key) - 1))
            parent = node

    def _add(self, parent: _Node, page: int, key: tuple[int, ...]) -> _Node:
        if node := self._nodes.get(page):  # the page has filled further since it was added
            assert node.parent
            node.parent.children.remove(node)
        else:
            node = self._nodes[page] = _Node(parent.scope, page=page)
            self._allocator.references[page] += 1
        node.parent, node.key = parent, key
        insort(parent.children, node, key=_KEY)
        return node

    def mark_used(self, pages: Sequence[int]) -> None:
        for page in pages:
            self.idle.pop(page, None)

    def mark_released(self, pages: Sequence[int]) -> None:
        """A text's last pages will be evicted first, since fewer other texts share them."""
        references = self._allocator.references
        self.idle.update((page, None) for page in reversed(pages) if page in self._nodes and references[page] == 1)

    def evict_until_free(self, count: int) -> None:
        while self._allocator.free_pages < count and self.idle:
            self._remove(self._nodes[next(iter(self.idle))])

    def forget_drafter(self) -> None:
        """The pages stay valid for the target, and a new drafter reads them again when it needs them."""
        for node in self._nodes.values():
            node.drafter_tokens = 0

    def clear(self) -> None:
        self._allocator.dereference(self._nodes)
        self._roots, self._nodes, self.idle = {}, {}, {}

    def _remove(self, node: _Node) -> None:
        """Its descendants go too, as nothing could find them."""
        assert node.parent
        node.parent.children.remove(node)
        if not self._roots[node.scope].children:
            del self._roots[node.scope]
        subtree = [node]
        for each in subtree:
            subtree += each.children
            del self._nodes[each.page]
            self.idle.pop(each.page, None)
        self._allocator.dereference(each.page for each in subtree)
