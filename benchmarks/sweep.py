"""A target's pass as decoding runs it, and the bare sweep over as many weights that it is compared with."""

import ctypes
import math
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from drafthead.kernels import build, huge_pages
from drafthead.kernels.attention import PageTable
from drafthead.kernels.compiler import Compiler
from drafthead.kernels.openmp import openmp_functions
from drafthead.model.graphs import Graphs, Tensors
from drafthead.model.stored_model import EMBEDDING, OUTPUT, parameter_shapes
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, ForwardBatch, Node, TreeTensors

SWEEP_ROWS = 5  # sweep.cpp has the same constant


def bare_sweep(target: Target) -> Callable[[], None]:
    """It reads two bytes for each weight of the target's matmuls."""
    shapes = parameter_shapes(target.model_info.config)
    shapes[OUTPUT] = shapes.pop(EMBEDDING)
    weights = huge_pages.empty([sum(map(math.prod, shapes.values()))], torch.bfloat16).fill_(0.01)
    with TemporaryDirectory() as folder:
        compiler = Compiler([*build._FLAGS.split(), f"-I{build._SOURCES}"])
        compiler.compile(Path(__file__).with_suffix(".cpp"), library := Path(folder, "sweep.so"))
        sweep, openmp = ctypes.CDLL(str(library)).sweep, openmp_functions()
    sweep.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p, ctypes.c_long]
    return lambda: sweep(weights.data_ptr(), weights.nbytes, openmp, torch.get_num_threads())


@torch.inference_mode()
def whole_pass(target: Target, context: int, tokens: int) -> Callable[[], object]:
    """From the arrays of a tree to the logits of all its nodes."""
    cache, last, graphs = target.new_cache(), target.last_layer, Graphs(target.device, target.can_capture)
    target.extend(ForwardBatch.of_spans([0], [range(3, 3 + context)], target.device), cache, ())
    cache.commit([0], [context])
    cache.allocator.reserve(0, context + tokens)
    tree = DraftTree([[Node(5 + index, index // 2) for index in range(tokens)]])

    def work(table: Tensors, nodes: Tensors) -> Tensors:
        forward_batch = TreeTensors(**nodes).forward_batch([0], PageTable(**table))
        return {"logits": target.logits(target.extend(forward_batch, cache, [last])[last])}

    @torch.inference_mode()
    def run() -> object:
        groups = [cache.table_arrays([0], tokens, graphs.pads_tables), tree.arrays(tokens)]
        return graphs.run(work, "pass", groups, tokens, cache.capacity)

    for _ in range(2):  # until it is recorded
        run()
    return run
