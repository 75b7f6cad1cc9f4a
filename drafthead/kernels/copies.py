"""The Python side of copies.h, but for paged caches: strided copies, and the mask of a tree."""

import torch
from torch import Tensor

from drafthead.kernels.library import kernels_run_on, launch

_AXES = 4


def strided_copy(
    to: Tensor, source: Tensor, index: Tensor | None = None, axis: int = 0, scatters: bool = False
) -> bool:
    """Copy `source`, or gather or scatter along `axis` by an `index` of the copied shape. It is False if it cannot."""
    if source.dtype != to.dtype or (index is not None and index.dtype != torch.int64):
        return False
    size, shape, indexed = to.element_size(), to.shape, to if scatters else source
    from_steps, index_steps, to_steps = list(source.stride()), [0] * to.dim(), list(to.stride())
    if index is not None:
        shape, index_steps, (to_steps if scatters else from_steps)[axis] = index.shape, list(index.stride()), 0
    axes = [each for each in zip(shape, from_steps, index_steps, to_steps, strict=True) if each[0] != 1]
    run = 1  # the elements that lie together on both sides
    while axes and axes[-1][1:] == (run, 0, run):
        run *= axes.pop()[0]
    if len(axes) > _AXES:
        return False
    sizes, *steps = zip(*[(1, 0, 0, 0)] * (_AXES - len(axes)), *axes, strict=True)
    in_bytes = (step * unit for each, unit in zip(steps, (size, 8, size), strict=True) for step in each)
    along = (1, 0) if index is None else (indexed.shape[axis], indexed.stride(axis) * size)
    launch("gather", to.dtype, shape.numel(), (source, index, to), (*sizes, *in_bytes, *along, scatters, run * size))
    return True


def tree_mask(parents: Tensor) -> tuple[Tensor, Tensor]:
    """For [B, N] parents, which come before their children: the [B, N, N] nodes that each sees, and [B, N] depths."""
    batch, width = parents.shape
    if kernels_run_on(parents):
        visible, depths = parents.new_empty((batch, width, width), dtype=torch.bool), parents.new_empty((batch, width))
        launch("tree_mask", parents.dtype, visible.numel(), (parents.contiguous(), visible, depths), (batch, width))
        return visible, depths
    nodes, ancestors = torch.arange(width, device=parents.device), parents
    visible = (nodes == nodes[:, None]).expand(batch, -1, -1)
    for _ in range((width - 1).bit_length()):  # each step doubles the generations that a node sees
        visible = visible | visible.gather(1, ancestors[..., None].expand(-1, -1, width))
        ancestors = ancestors.gather(1, ancestors)
    return visible, visible.sum(2) - 1
