"""The prompts of a check."""

from collections.abc import Sequence

from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.data.sources.spec import Source
from drafthead.formats.export import Export
from drafthead.runtime.errors import require

PROMPTS = (
    *("Why is the sky blue?", "Explain photosynthesis to a child.", "Write a short poem about rain."),
    *("Give me three tips for sleeping better.", "What causes the seasons?", "Describe how to make pancakes."),
    *("Write an email that asks for a day off.", "Compare trains and planes for a long trip."),
    *("Tell a story about a lost key.", "What is the difference between a virus and a bacterium?"),
    *("Write a Python function that reverses a string.", "Write a SQL query that counts orders per customer."),
    *("What does a hash table do?", "Write a shell command that finds large files.", "Implement binary search in C."),
    *("A shirt costs $20 and is 15% off. What does it cost now?", "Solve 3x + 7 = 22 step by step."),
    *("A car goes 180 km in 2.5 hours. How fast is it?", "Translate into French: the meeting starts at noon."),
    "List the planets in order, as JSON.",
)


def read_prompts(export: Export, files: Sequence[str], limit: int, max_new_tokens: int) -> list[list[int]]:
    """The token ids of the first `limit` prompts of each file, or of the built-in prompts."""
    model_info = export.origin.model_info
    chat = model_info.chat(export.stored.template_args)
    sources = (Source.of(name).for_target(chat.takes_images) for name in files)
    rows = [row for source in sources for row in read_conversations(source, limit)]
    require(not any(row.images for row in rows), "The check sends token ids, which hold no images. Use text prompts.")
    prompts = [Dialogue(row, chat).prompt() for row in rows]
    prompts = prompts or [chat.encode_prompt([{"role": "user", "content": text}]) for text in PROMPTS[:limit]]
    longest = max(map(len, prompts))
    require(
        longest + max_new_tokens < model_info.context,
        f"A prompt of {longest:,} tokens and its reply do not fit the target's context of {model_info.context:,}. "
        "Lower --max-new-tokens, or use shorter prompts.",
    )
    return prompts


def context_for(export: Export, prompts: Sequence[list[int]], max_new_tokens: int) -> int:
    """Engines stop drafting shortly before the end of their context, so this leaves room for a chain to spare."""
    return max(map(len, prompts)) + max_new_tokens + 2 * export.serving("").chain + 8
