"""Runs passes on the target's device: a prefill, or a round's drafting, verification and commit.

On a CPU the host takes over between those steps, and so can skip work that no accepted path needs. On a GPU it would
only keep the device waiting. There the same steps are queued together, as one CUDA graph with one read by the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from drafthead.inference.drafters.base import DeviceDraft, Drafter, DraftRequest
from drafthead.inference.kv_manager import KVManager
from drafthead.inference.latency import Stopwatch
from drafthead.inference.sampler import (
    Sampler,
    SamplingSite,
    check_finite,
    keyed_maxima,
    keyed_tokens,
    read_tokens,
    score_prompt,
)
from drafthead.inference.sampling import SamplingBatch, sampling_arrays
from drafthead.inference.scheduler import PrefillBatch
from drafthead.inference.sequence import SequenceState
from drafthead.inference.verify import AcceptedPath, TreeLogits, accepted_nodes, first_logits, verify
from drafthead.kernels.attention import PageTable
from drafthead.model.graphs import Arrays, Graphs, Tensors, fits_graph, padded_size, upload
from drafthead.model.image_inputs import NO_IMAGES, ImageInputs
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, ForwardBatch, TreeTensors, span_arrays
from drafthead.model.vision import Chunk, Encoded, vision_of


class Verified(NamedTuple):
    """A round's outcome. The accepted paths' cache entries are in place, but not yet committed."""

    proposed: DraftTree | None  # before pruning; None if the drafter did not run
    width: int
    paths: list[AcceptedPath]
    guessed: Sequence[Sequence[int]]
    draft_seconds: float
    target_seconds: float


class ModelRunner:
    def __init__(self, target: Target, drafter: Drafter, sampler: Sampler, kv: KVManager) -> None:
        self._target, self._drafter, self._sampler, self._kv = target, drafter, sampler, kv
        self._layers = {*drafter.layers, target.last_layer}
        self.encodes_images = True  # a replay has their features already
        self._encoded: WeakKeyDictionary[SequenceState, Encoded] = WeakKeyDictionary()  # while a prompt is prefilled
        self.graphs = Graphs(target.device, target.can_capture)
        # The start, and the ends of drafting and of the target's pass. A graph records external events at each replay.
        is_cuda = target.device.type == "cuda"
        self._events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(3)] if is_cuda else []

    def prefill(self, batch: PrefillBatch, sampled_rows: Sequence[int]) -> list[int]:
        """Run the chunks, and return the token that follows each of the `sampled_rows`."""
        target, cache, slots = self._target, self._kv.cache, [sequence.slot for sequence in batch.sequences]
        width = max(map(len, batch.chunks))
        ends = {"at": np.array([row * width + len(batch.chunks[row]) - 1 for row in sampled_rows], np.int64)}
        table_fields, spans, last = upload(
            [cache.table_arrays(slots, width), span_arrays(batch.chunks), ends], target.device
        )
        table = PageTable(**table_fields)
        forward_batch = replace(ForwardBatch.of_padded_spans(slots, table, **spans), images=self._images(batch))
        features = target.extend(forward_batch, cache, self._layers)
        self._kv.features.write(table, features)
        for row, sequence in enumerate(batch.sequences):
            if sequence.scores_prompt:
                start = cache.lengths[sequence.slot]
                score_prompt(target, sequence, start, features[target.last_layer][row, : len(batch.chunks[row])])
        if not sampled_rows:
            return []
        logits = target.logits(features[target.last_layer].flatten(0, 1).index_select(0, last["at"]))
        return self._sampler.sample(logits, [SamplingSite(batch.sequences[row]) for row in sampled_rows])

    def _images(self, batch: PrefillBatch) -> ImageInputs:
        if not (self.encodes_images and any(sequence.request.images for sequence in batch.sequences)):
            return NO_IMAGES
        vision, chunks = vision_of(self._target), []
        for sequence, tokens in zip(*batch, strict=True):
            request, start = sequence.request, self._kv.cache.lengths[sequence.slot]
            encoded = self._encoded.pop(sequence, None) or vision.encode(request.images, request.cache_scope)
            if start + len(tokens) < sequence.prefill_end:
                self._encoded[sequence] = encoded
            sequence.position_offset = -sum(image.saved_positions for _, image in encoded)
            chunks.append(Chunk(encoded, start, start + len(tokens)))
        return vision.inputs(chunks)

    def round(
        self,
        sequences: Sequence[SequenceState],
        draft_requests: Sequence[DraftRequest],
        prune: Callable[[DraftTree], DraftTree],
    ) -> Verified:
        """With no `draft_requests`, this is a step of plain decoding."""
        stopwatch, drafter = Stopwatch(self._target.device), self._drafter
        on_device = bool(self._events) and not self._sampler.needs_host(sequences, self._target.device)
        nodes = max((each.full_config.nodes for each in draft_requests), default=0)
        whole = draft_requests and on_device and self.graphs.enabled and fits_graph(len(sequences), 1 + nodes)
        if whole and (draft := drafter.prepare(draft_requests)):
            return self._draft_and_verify_on_device(sequences, draft, 1 + nodes)
        proposed = drafter.draft(draft_requests) if draft_requests else None
        tree = prune(proposed) if proposed else DraftTree.of_roots([sequence.tokens[-1] for sequence in sequences])
        draft_seconds = stopwatch.lap(wait=False)  # a drafter has waited for its own results
        width = padded_size(tree.width) if self.graphs.enabled else tree.width
        # On a pass too large for a graph, every node's logits would take too much memory, and waits matter little.
        if on_device and fits_graph(len(sequences), width) and not tree.max_guesses:
            verified = self._verify_on_device(sequences, tree, width)
        else:
            verified = self._verify_on_host(sequences, tree, width)
        return verified._replace(proposed=proposed, draft_seconds=draft_seconds)

    def _draft_and_verify_on_device(
        self, sequences: Sequence[SequenceState], draft: DeviceDraft, width: int
    ) -> Verified:
        """The host has not seen the tree, so it reads it together with the target's tokens."""

        def with_tree(choices: Tensor, tree: TreeTensors) -> Tensor:
            return torch.cat([choices[:, None].float(), tree.stacked()], dim=1)

        rows = self._run_on_device(sequences, draft, width, with_tree).tolist()
        return self._verified(DraftTree.of_stacked([row[1:] for row in rows]), [row[0] for row in rows], width)

    def _verify_on_device(self, sequences: Sequence[SequenceState], tree: DraftTree, width: int) -> Verified:
        draft = DeviceDraft(_given_tree, "given", [tree.arrays(width)], width, depth=width - 1)
        choices = self._run_on_device(sequences, draft, width, lambda choices, _: choices).tolist()
        return self._verified(tree, choices, tree.width)

    def _run_on_device(
        self,
        sequences: Sequence[SequenceState],
        draft: DeviceDraft,
        width: int,
        result: Callable[[Tensor, TreeTensors], Tensor],
    ) -> Tensor:
        """The target chooses a token after every node, since finding out which are reached would take a wait.

        `result` packs what the host will read, from those [B, N] tokens and the tree.
        """
        target, slots, events = self._target, [sequence.slot for sequence in sequences], self._events
        longest = 1 + draft.depth

        def work(
            table_fields: Tensors, offset_fields: Tensors, sampling_fields: Tensors, *draft_fields: Tensors
        ) -> Tensors:
            events[0].record()
            table, tree = PageTable(**table_fields), draft.work(*draft_fields)
            events[1].record()
            forward_batch = _with_offsets(tree.forward_batch(slots, table), offset_fields)
            features = target.extend(forward_batch, self._kv.cache, self._layers)
            logits = target.logits(features[target.last_layer].flatten(0, 1))
            events[2].record()
            sampling = SamplingBatch(**sampling_fields).at(forward_batch.depths)
            choices = keyed_tokens(logits, sampling).view_as(tree.tokens)
            self._kv.features.write(table, features)
            self._move_paths(table, accepted_nodes(tree, forward_batch.visible, choices, longest))
            return {"result": result(choices, tree)}

        params = [sequence.request.sampling_params for sequence in sequences]
        sampling = sampling_arrays(params, [sequence.position for sequence in sequences], longest)
        groups = [self._table_arrays(slots, width), _offset_arrays(sequences), sampling, *draft.groups]
        with torch.cuda.device(target.device):
            outputs = self.graphs.run(work, draft.key, groups, max(width, draft.width), self._kv.cache.capacity)
        return outputs["result"]

    def _verified(self, tree: DraftTree, choices: Sequence[Sequence[float]], width: int) -> Verified:
        """Repeat the device's walk down the tree, for the host's records."""
        paths = verify(tree, lambda growing: [int(choices[path.row][path.nodes[-1]]) for path in growing])
        check_finite([path.tokens[-1] for path in paths])
        seconds = (start.elapsed_time(end) / 1000 for start, end in pairwise(self._events))
        return Verified(tree, width, paths, (), *seconds)

    def _verify_on_host(self, sequences: Sequence[SequenceState], tree: DraftTree, width: int) -> Verified:
        target, slots, graphs = self._target, [sequence.slot for sequence in sequences], self.graphs
        stopwatch, table_arrays = Stopwatch(target.device), self._table_arrays(slots, width)
        # A CPU's recording goes on to the likeliest nodes' logits, and to their tokens unless those need the host.
        # A CUDA graph would hold too much memory with them.
        sampling: Arrays = {}
        if chooses := graphs.records and not self._sampler.needs_host(sequences, target.device):
            params = [sequence.request.sampling_params for sequence in sequences]
            sampling = sampling_arrays(params, [sequence.position for sequence in sequences], width)
            chooses, sampling = ("filters" not in sampling), {} if "filters" in sampling else sampling

        def work(table_fields: Tensors, offset_fields: Tensors, tree_fields: Tensors, noise: Tensors) -> Tensors:
            forward_batch = _given_tree(tree_fields).forward_batch(slots, table := PageTable(**table_fields))
            features = target.extend(_with_offsets(forward_batch, offset_fields), self._kv.cache, self._layers)
            self._kv.features.write(table, features)
            outputs = {"hidden": features[target.last_layer]}
            if graphs.records:
                outputs["logits"] = first = first_logits(target, outputs["hidden"])
                if chooses:
                    at_nodes = SamplingBatch(**noise).at(forward_batch.depths[:, : first.shape[1]])
                    outputs["best"], outputs["tokens"] = keyed_maxima(first.flatten(0, 1), at_nodes)
            return outputs

        groups = [table_arrays, _offset_arrays(sequences), tree.arrays(width), sampling]
        outputs = graphs.run(work, ("features", chooses), groups, width, self._kv.cache.capacity)
        logits = TreeLogits(target, tree, outputs["hidden"], outputs.get("logits"))
        logits.compute([(row, 0) for row in range(len(sequences))])
        guessed, target_seconds = logits.tokens_after_guesses(), stopwatch.lap()
        chosen = read_tokens(outputs["best"], outputs["tokens"]) if chooses else []
        chosen_nodes = len(chosen) // len(sequences)

        def next_tokens(paths: Sequence[AcceptedPath]) -> list[int]:
            ends = [(path.row, path.nodes[-1]) for path in paths]
            if all(node < chosen_nodes for _, node in ends):
                check_finite(tokens := [chosen[row * chosen_nodes + node] for row, node in ends])
                return tokens
            sites = [
                SamplingSite(sequences[path.row], path.tokens, tree.sampled_child(path.row, path.nodes[-1]))
                for path in paths
            ]
            return self._sampler.sample(logits.take(ends), sites)

        paths = verify(tree, next_tokens)
        if any(path.nodes[-1] >= len(path.nodes) for path in paths):  # or else the first nodes were the path
            longest = max(len(path.nodes) for path in paths)
            nodes = np.array([path.nodes + [0] * (longest - len(path.nodes)) for path in paths], np.int64)
            table_fields, accepted = upload([table_arrays, {"nodes": nodes}], target.device)
            self._move_paths(PageTable(**table_fields), accepted["nodes"])
        return Verified(tree, tree.width, paths, guessed, 0.0, target_seconds)

    def _table_arrays(self, slots: Sequence[int], width: int) -> Arrays:
        return self._kv.cache.table_arrays(slots, width, padded=self.graphs.pads_tables)

    def _move_paths(self, table: PageTable, paths: Tensor) -> None:
        if paths.shape[1] > 1:
            self._kv.cache.move_paths(table, paths)
            self._kv.features.move_paths(table, paths)


def _offset_arrays(sequences: Sequence[SequenceState]) -> Arrays:
    offsets = [sequence.position_offset for sequence in sequences]
    return {"offsets": np.array(offsets, np.int64)} if any(offsets) else {}


def _with_offsets(forward_batch: ForwardBatch, fields: Tensors) -> ForwardBatch:
    return replace(forward_batch, images=ImageInputs(fields["offsets"][None, :, None])) if fields else forward_batch


def _given_tree(fields: Tensors) -> TreeTensors:
    return TreeTensors(**fields)
