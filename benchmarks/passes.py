"""A target pass against its matrix products alone, and a round of drafting against the pass.

The products run on each kernel that this machine has, and the fastest is the yardstick. Here the pass gives logits for
every node, which decoding does not. The head is untrained, and drafts a fixed number of levels.

    python benchmarks/passes.py [--nodes 0 16] [--context 200]
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import bundled_recipe, in_turns, parser, start, table
from sweep import whole_pass
from torch import Tensor

from drafthead.heads.families import family
from drafthead.inference.drafters.base import DraftRequest
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import fixed_tree
from drafthead.inference.replay import DrafterFeed
from drafthead.kernels.library import kernels_support
from drafthead.model.linear import Weights, frozen_linear, library_product
from drafthead.model.loading import load_hf_model
from drafthead.model.target import Target

LEVELS = 3


def matrices(model: Any) -> list[Tensor]:
    """Joined, as the pass has them, which is the faster way."""
    joined = []
    while model.model.layers:
        layer = model.model.layers.pop(0)
        attention, mlp = layer.self_attn, layer.mlp
        groups = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
        groups += [[mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
        joined += [torch.cat([each.weight for each in group]) for group in groups]
    return [*joined, model.lm_head.weight]


def products_alone(products: list[Callable[[Tensor], Tensor]], weights: list[Tensor], rows: int) -> Callable[[], None]:
    inputs = {weight.shape[1]: torch.randn(rows, weight.shape[1]).to(weight) for weight in weights}
    pairs = [(product, inputs[weight.shape[1]]) for product, weight in zip(products, weights, strict=True)]

    def run() -> None:
        for product, x in pairs:
            product(x)

    if not weights[0].is_cuda:
        return run
    run()
    graph = torch.cuda.CUDAGraph()  # or launching them would count as their time
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def drafting(target: Target, context: int, recipe: str) -> Callable[[], None]:
    settings, _ = bundled_recipe(recipe, target)
    head = family(settings.type)(settings, settings.shape_for(target.model_info.config))
    drafter = head_drafter(head, target, approximate=True)

    feed = DrafterFeed(drafter, target, fixed_tree(chain=LEVELS))

    def features(tokens: int) -> dict[int, Tensor]:
        return dict.fromkeys(head.taps, torch.randn(tokens, head.shape.hidden_size).to(target.device, target.dtype))

    feed.extend(0, range(1 + context), features(context))
    accepted = features(LEVELS)

    def run() -> None:
        feed.extend(0, range(1 + LEVELS), accepted)
        drafter.propose([DraftRequest(0, 5, context, SamplingParams(), fixed_tree(chain=LEVELS))])

    return run


@torch.inference_mode()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--nodes", nargs="+", type=int, default=[0, 4, 8, 16, 32])
    arguments.add_argument("--context", type=int, default=200)
    arguments.add_argument("--recipe", default="eagle3", help="a bundled one, for its head")
    arguments.add_argument("--turns", type=int, default=25)
    options = arguments.parse_args()
    target = start(options)
    weights = matrices(load_hf_model(target.model_info, target.dtype, target.device))
    kernels: dict[str, Any] = {"PyTorch's": [library_product(weight) for weight in weights]}
    if kernels_support(weights[0]):
        kernels["our"] = [frozen_linear(Weights(weight), batch_invariant=True) for weight in weights]
    rows = []
    for nodes in options.nodes:
        draft = drafting(target, options.context, options.recipe)
        arms = {name: products_alone(products, weights, 1 + nodes) for name, products in kernels.items()}
        arms |= {"pass": whole_pass(target, options.context, 1 + nodes), "drafting": draft}
        times = in_turns(arms, target.device, options.turns)
        fastest = min(kernels, key=lambda name: statistics.median(times[name]))
        ratios = [
            statistics.median(a / b for a, b in zip(times[arm], times[yardstick], strict=True))
            for arm, yardstick in (("pass", fastest), ("drafting", "pass"))
        ]
        milliseconds = [1000 * statistics.median(times[name]) for name in (*kernels, "pass")]
        rows.append([nodes, *map(partial(round, ndigits=1), milliseconds), *(f"{ratio:.2f}" for ratio in ratios)])
    header = ["Nodes", *(f"Products on {name} kernel, ms" for name in kernels), "Pass, ms", "Against the fastest"]
    table([*header, f"A chain of {LEVELS} drafts, in passes"], rows)


if __name__ == "__main__":
    main()
