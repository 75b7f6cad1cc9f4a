"""What the drafters that run a model share: reading the committed text, and drafting as work for a device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drafthead.inference.drafters.base import AcceptedTokens, DeviceDraft, Drafter, DraftRequest
from drafthead.inference.drafters.host_trees import HostTrees
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier, TreeLimits
from drafthead.inference.policy import TreeConfig, widest
from drafthead.inference.sampling import SamplingBatch, sampling_arrays
from drafthead.kernels.attention import PageTable
from drafthead.model.architecture import MAX_NODES
from drafthead.model.cache import FeatureCache, KVCache
from drafthead.model.graphs import SMALL_CPU_BATCH, Arrays, Graphs, Tensors, Work, upload
from drafthead.model.tree import DraftTree, ForwardBatch, TreeTensors, span_arrays

# A tree's first pass also reads the tokens that were accepted since the last. In a graph it has one of these widths.
_UNREAD_WIDTHS = (2, 3, 5, 9, 17)
_SMALL_BATCH = 16
_TOKENS_PER_PASS = 1024
_MIN_CHILDREN = 8  # that the host is shown for each node, so that trees of many sizes share a recording
_SIBLINGS_SHARE = 0.1  # of the probability, that a node's unlikelier children have between them


class Roots(NamedTuple):
    """Where the trees of a batch start."""

    slots: Sequence[int]
    table: PageTable  # of the drafter's cache, after all that it has read
    tokens: Tensor  # [B]
    states: Tensor  # [B, 1, ...]: what `read` gave for the last entry
    chain_lengths: Tensor  # [B]: the nodes of a chain; for a tree, more than any drafter has steps


class ModelBasedDrafter(Drafter, ABC):
    """Entries that are made while drafting are never kept. Accepted tokens are read again, with their true features."""

    shift: int  # cache entry i reads the token at i + shift

    def __init__(self, cache: KVCache, builder: DraftTreeBuilder, can_capture: bool = True) -> None:
        self.cache, self.caches, self._builder = cache, [cache], builder
        self.can_capture, self.graphs = can_capture, Graphs(cache.device, can_capture, SMALL_CPU_BATCH)
        self.fixed_shapes = self.graphs.enabled
        self._texts: dict[int, list[int]] = {}

    @abstractmethod
    def read(self, forward_batch: ForwardBatch) -> Tensor:
        """Add a span of committed tokens to the cache. Returns a [B, N, ...] state for each."""

    @abstractmethod
    def start(self, roots: Roots) -> tuple[Tensor, Tensors]:
        """The [B, 1, D] logits of the roots' children, and what `expand` needs besides."""

    @abstractmethod
    def expand(
        self, slots: Sequence[int], table: PageTable, frontier: Frontier, carried: Tensors
    ) -> tuple[Tensor, Tensors]:
        """The [B, W or 1, D] logits that follow a frontier, and what is carried to the next. `table` is the roots'."""

    def within_reach(self, tree_config: TreeConfig) -> TreeConfig:
        """The part of a tree that the model can draft."""
        return tree_config

    def attach(self, features: FeatureCache) -> None:
        self._features, self.cache.allocator = features, features.allocator
        # Any earlier graphs read another engine's features.
        self.graphs = Graphs(self.cache.device, self.can_capture, SMALL_CPU_BATCH)

    def headroom(self, tree_config: TreeConfig) -> int:
        return 1 + self._builder.max_frontier(tree_config.nodes) * tree_config.depth

    def observe(self, accepted: AcceptedTokens) -> None:
        for slot, span in zip(accepted.slots, accepted.spans, strict=True):
            self._texts.setdefault(slot, [span[0]]).extend(span[1:])

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self._texts.pop(slot, None)

    def lagging(self, slots: Sequence[int]) -> list[int]:
        return [slot for slot in slots if len(self._texts[slot]) - self._first_unread(slot) > _UNREAD_WIDTHS[-1]]

    def catch_up(self, slots: Sequence[int], max_tokens: float) -> None:
        """The last token is left for the next tree, which starts from its state.

        Slots are read one by one, because padding would overwrite entries in pages that other sequences share.
        """
        for slot in slots:
            while True:
                start, text = self._first_unread(slot), self._texts[slot]
                if (count := int(min(len(text) - 1 - start, max_tokens, _TOKENS_PER_PASS))) < 1:
                    break
                groups = [self.cache.table_arrays([slot], count), span_arrays([text[start : start + count]])]
                table, spans = upload(groups, self.cache.device)
                self.read(ForwardBatch.of_padded_spans([slot], PageTable(**table), **spans))
                self.cache.commit([slot], [count])
                max_tokens -= count

    def prepare(self, draft_requests: Sequence[DraftRequest]) -> DeviceDraft | None:
        return self._draft(draft_requests) if self.fixed_shapes and self.cache.device == self._features.device else None

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        if not self.fixed_shapes:
            # A model seldom guesses what follows a run of forced tokens, so there the grammar drafts alone.
            if not any(forced := [each.is_forced for each in draft_requests]):
                return self._draft_on_host(draft_requests)
            if all(forced):
                return super().propose(draft_requests)
            return self._draft_on_host([replace(e, max_depth=0) if e.is_forced else e for e in draft_requests])
        draft = self._draft(draft_requests)

        def work(*fields: Tensors) -> Tensors:
            tree = draft.work(*fields)
            return {"tree": tree.stacked()} if tree.q is None else {"tree": tree.stacked(), "q": tree.q}

        outputs = self.graphs.run(work, draft.key, draft.groups, draft.width, self.cache.allocator.capacity)
        return DraftTree.of_stacked(outputs["tree"].tolist(), outputs.get("q"))

    def _first_unread(self, slot: int) -> int:
        return self.cache.lengths.get(slot, 0) + self.shift

    def _take_unread(
        self, draft_requests: Sequence[DraftRequest], configs: Sequence[TreeConfig], shape: TreeConfig
    ) -> list[Arrays]:
        """The arrays for `_read_roots`, and the noise. The tokens count as read from here on."""
        slots = [each.slot for each in draft_requests]
        unread = [self._texts[slot][self._first_unread(slot) :] for slot in slots]
        width = max(map(len, unread))
        if self.fixed_shapes:
            # A small batch is padded generously, so that a change of the tree needs no graph of its own.
            generous = _UNREAD_WIDTHS[-2] if len(slots) <= _SMALL_BATCH else 0
            wanted = max(width, generous, min(1 + shape.depth, _UNREAD_WIDTHS[-1]))
            width = next((each for each in _UNREAD_WIDTHS if each >= wanted), wanted)
        params = [each.sampling_params for each in draft_requests]
        groups = [
            self.cache.table_arrays(slots, width + self.headroom(shape), padded=self.graphs.pads_tables),
            span_arrays(unread, width),
            {
                "tokens": np.array([each.root for each in draft_requests], np.int64),
                "lengths": np.array([len(self._texts[slot]) - self.shift for slot in slots], np.int64),
                "chain_lengths": np.array([each.nodes if each.chain else MAX_NODES for each in configs], np.int64),
            },
            sampling_arrays(params, [each.position + 1 for each in draft_requests], max(shape.depth, 1)),
        ]
        self.cache.commit(slots, list(map(len, unread)))
        return groups

    def _read_roots(self, slots: Sequence[int], table_fields: Tensors, spans: Tensors, roots: Tensors) -> Roots:
        table, last = PageTable(**table_fields), spans["last"]
        after = table._replace(lengths=roots["lengths"])
        states = self.read(ForwardBatch.of_padded_spans(slots, table, **spans))
        states = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))
        return Roots(slots, after, roots["tokens"], states, roots["chain_lengths"])

    def _draft(self, draft_requests: Sequence[DraftRequest]) -> DeviceDraft:
        """The whole tree as one piece of work, with shapes that do not depend on the drafts."""
        builder, slots = self._builder, [each.slot for each in draft_requests]
        configs = [self.within_reach(each.tree_config) for each in draft_requests]
        shape = widest([self.within_reach(each.full_config) for each in draft_requests])
        shape = replace(shape, min_probability=0.0)  # each value would need a graph of its own

        def work(table: Tensors, spans: Tensors, fields: Tensors, sampling: Tensors, limits: Tensors) -> TreeTensors:
            logits, carried = self.start(roots := self._read_roots(slots, table, spans, fields))

            def expand(frontier: Frontier) -> Tensor:
                nonlocal carried
                logits, carried = self.expand(slots, roots.table, frontier, carried)
                return logits

            return builder.grow(roots.tokens, logits, expand, shape, TreeLimits(**limits), SamplingBatch(**sampling))

        groups = [*self._take_unread(draft_requests, configs, shape), builder.limit_arrays(configs, shape)]
        width = max(groups[1]["tokens"].shape[1], builder.max_frontier(shape.nodes))
        return DeviceDraft(work, shape, groups, width, shape.depth)

    def _draft_on_host(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        """Each level is one piece of work, as wide as the nodes that are worth expanding."""
        builder, slots = self._builder, [each.slot for each in draft_requests]
        configs = [self.within_reach(each.tree_config) for each in draft_requests]
        shape, trees = widest(configs), HostTrees([each.root for each in draft_requests], configs, builder)
        # Few siblings can each be likelier than the policy asks for.
        most = min(shape.nodes, int(_SIBLINGS_SHARE / shape.min_probability)) if shape.min_probability else shape.nodes
        count = 1 if shape.chain else max(1 << (most - 1).bit_length(), _MIN_CHILDREN)

        def children(logits: Tensor, sampling: Tensors) -> Tensors:
            return builder.children(logits, trees.depth + 1, count, shape.sampled, SamplingBatch(**sampling))

        def with_children(logits: Tensor, carried: Tensors, sampling: Tensors) -> Tensors:
            """A CPU's filters look at the logits, which no recording may do, so they run after the level."""
            return carried | ({"unfiltered": logits} if "filters" in sampling else children(logits, sampling))

        def first_level(table: Tensors, spans: Tensors, roots: Tensors, sampling: Tensors) -> Tensors:
            return with_children(*self.start(self._read_roots(slots, table, spans, roots)), sampling)

        def next_level(table: Tensors, frontier: Tensors, sampling: Tensors, **carried: Tensor) -> Tensors:
            expanded = self.expand(slots, PageTable(**table), Frontier(trees.depth, **frontier), carried)
            return with_children(*expanded, sampling)

        table, spans, roots, sampling = self._take_unread(draft_requests, configs, shape)
        work: Work = first_level
        inputs, carried, q_by_depth = [table, spans, roots], Tensors(), []
        table = table | {"lengths": roots["lengths"]}
        while True:
            noise = sampling and sampling | {"keys": sampling["keys"][:, trees.depth, None]}
            key, width = (trees.depth, count, shape.sampled), inputs[1]["tokens"].shape[1]
            carried = dict(self.graphs.run(work, key, [*inputs, noise], width, self.cache.capacity, **carried))
            if "filters" in noise:
                carried |= children(carried.pop("unfiltered"), *upload([noise], self.cache.device))
            q_by_depth += [carried.pop("q").clone()] if shape.sampled else []
            if not (frontier := trees.add_level(carried.pop("logprobs").tolist(), carried.pop("indices").tolist())):
                return DraftTree(trees.nodes(), builder.to_target_ids(q_by_depth) if shape.sampled else None)
            work, inputs = next_level, [table, frontier]


def no_ancestors(roots: Roots) -> Tensor:
    """The mask of the roots over the drafter's uncommitted entries, of which there are none yet."""
    return torch.zeros(len(roots.tokens), 1, 0, dtype=torch.bool, device=roots.tokens.device)
