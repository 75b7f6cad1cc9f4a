"""The synthetic workload of gpu.py: a target and a head with random weights, and scripts for what those cannot give."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from common import bundled_recipe
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import drafthead.recipes
from drafthead.data.conversation import Conversation, Dialogue, Turn
from drafthead.data.endpoint.apis import ReplyRequest
from drafthead.data.replies import SampleBuilder
from drafthead.heads.base import Head
from drafthead.heads.families import family
from drafthead.inference.drafters.base import DeviceDraft, Drafter, DrafterWrapper, DraftRequest
from drafthead.model.fused import FusedTarget
from drafthead.model.graphs import Tensors
from drafthead.model.info import ModelInfo
from drafthead.model.probe import Probe
from drafthead.model.target import Target
from drafthead.model.tree import TreeTensors
from drafthead.training.settings import TrainSettings

RECIPE = "llama-3.1-8b/eagle3"
_WORDS = ("<unk>", "<turn>", "<end>", "user", "assistant")
_TEMPLATE = (
    "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)
_ACCURACY = 0.78  # of each draft step; at a depth of 5 it gives 3.5 tokens a round, as published heads do


@dataclass(frozen=True)
class Sizes:
    """Lengths are in tokens."""

    config: dict[str, Any] = field(default_factory=dict)  # what differs from the recipe's target
    prompt: int = 200
    reply: int = 576  # the mean
    context: int = 1000  # at which single rounds are timed
    rounds: int = 100
    exact_replies: int = 16
    training_tokens: int = 8192
    training_steps: int = 12
    batch_size: int = 256  # in writing replies
    server_batch_size: int = 32
    server_rounds: int = 1500  # after as many to warm up
    matrix_side: int = 8192


FULL = Sizes()
_TINY_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_TINY_CONFIG = {**_TINY_LAYERS, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 400}
TINY = Sizes(_TINY_CONFIG, 12, 24, 40, 6, 2, 256, 2, 4, 4, 60, 64)
REHEARSALS = {"quick": TINY, "long": replace(FULL, config=_TINY_CONFIG, matrix_side=TINY.matrix_side)}


def random_target(sizes: Sizes, folder: Path, exact: bool = True) -> Target:
    """Its tokenizer has a word for every id, so that any reply can go into the next turn's prompt."""
    config = AutoConfig.from_pretrained(Path(drafthead.recipes.__file__).parent / Path(RECIPE).parent, **sizes.config)
    config.bos_token_id, config.eos_token_id = None, _WORDS.index("<end>")
    config.save_pretrained(folder)
    words = [*_WORDS, *(f"w{index}" for index in range(len(_WORDS), config.vocab_size))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, _WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=_TEMPLATE)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    model.lm_head.weight[: len(_WORDS)] = 0  # so that only the script ends a reply
    probe = Probe.of(model, SimpleNamespace(encode=lambda _: range(10, 30)))  # the probe's own words are all unknown
    target = FusedTarget(ModelInfo(str(folder), tokenizer=tokenizer), model, exact)
    if failure := probe.failure(target):
        raise RuntimeError(f"The target {failure}.")
    return target


def random_head(target: Target) -> tuple[Head, TrainSettings]:
    settings, train = bundled_recipe(RECIPE, target)
    with target.device:
        return family(settings.type)(settings, settings.shape_for(target.model_info.config)), train


def random_tokens(target: Target, count: int, luck: random.Random) -> list[int]:
    return [luck.randrange(len(_WORDS), target.vocab_size) for _ in range(count)]


def random_length(mean: int, luck: random.Random) -> int:
    """Log-normal, like the lengths of real prompts and replies."""
    return min(max(round(mean * luck.lognormvariate(-0.25, 0.7)), 2), 4 * mean)


def conversations(target: Target, count: int, sizes: Sizes) -> list[Conversation]:
    """One in five has several turns."""
    luck = random.Random(0)

    def turn() -> Turn:
        words = (f"w{token}" for token in random_tokens(target, random_length(sizes.prompt, luck), luck))
        return Turn(({"role": "user", "content": " ".join(words)},))

    return [Conversation(tuple(turn() for _ in range(1 if row % 5 else luck.randint(2, 4)))) for row in range(count)]


class ScriptedReplies(SampleBuilder):
    """A reply ends at a random length, whose mean is a quarter of `max_new_tokens`."""

    def _next_request(self, dialogue: Dialogue) -> ReplyRequest | None:
        if not (request := super()._next_request(dialogue)):
            return None
        length = random_length(self.settings.max_new_tokens // 4, random.Random(request.seed))
        return replace(request, max_tokens=min(length, request.max_tokens))


class ScriptedDrafter(DrafterWrapper):
    """Does all of a head's work, and then swaps its tree for one that is right as often as a trained head's."""

    def __init__(self, head: Drafter, vocab_size: int) -> None:
        super().__init__(head)
        self.texts: dict[int, list[int]] = {}  # by slot, the prompt and the reply of plain decoding
        self._vocab_size, self._luck = vocab_size, random.Random(0)

    def prepare(self, draft_requests: Sequence[DraftRequest]) -> DeviceDraft | None:
        draft = self.drafters[0].prepare(draft_requests)
        assert draft, "the head does not run in a CUDA graph"

        def work(*fields: Tensors) -> TreeTensors:
            draft.work(*fields[:-1])
            return TreeTensors(**fields[-1])

        tokens, parents, scores = zip(*map(self._tree, draft_requests), strict=True)
        script = {"tokens": np.array(tokens), "parents": np.array(parents), "scores": np.array(scores, np.float32)}
        return draft._replace(work=work, groups=[*draft.groups, script])

    def _tree(self, request: DraftRequest) -> tuple[list[int], list[int], list[float]]:
        """The last node of each level is the parent of the next, and may be the right one."""
        nodes, depth = request.full_config.nodes, request.full_config.depth
        tokens, parents, scores = [request.root], [0], [0.0]
        for level, right in enumerate(self.texts[request.slot][request.position + 1 :][: request.tree_config.depth]):
            parent, siblings = len(tokens) - 1, nodes * (level + 1) // depth - nodes * level // depth
            miss = self._luck.random() >= _ACCURACY
            tokens += [(right + miss + index) % self._vocab_size for index in reversed(range(siblings))]
            parents += [parent] * siblings
            scores += [scores[parent] - 9.0] * (siblings - 1) + [scores[parent] + np.log(_ACCURACY)]
        padding = range(len(tokens), 1 + nodes)
        return tokens + [0] * len(padding), [*parents, *padding], scores + [-np.inf] * len(padding)
