"""The first words of the prompts that the target writes itself, and the second turns that follow some of them."""

import random
from string import Template
from typing import NamedTuple

FOLLOW_UP_SHARE = 0.4  # of the conversations
# A tokenizer of this size is made for many languages. A model with a smaller one rarely serves them.
_MULTILINGUAL_VOCABULARY = 100_000
_OTHER_LANGUAGE_SHARES = {False: 0.05, True: 0.3}  # of the chat prompts, by whether the tokenizer is multilingual

# Twenty prompts in a row follow this pattern: 45% chat, 25% code, 20% maths and 10% other.
_CYCLE = (
    *("chat", "code", "math", "other", "chat") * 2,
    *("chat", "code", "math", "chat", "code"),
    *("chat", "math", "chat", "code", "chat"),
)

_OPENINGS = {
    "chat": (
        "What is the",
        "What are some",
        "What would happen if",
        "Why do",
        "Why is $topic",
        "How do I",
        "How does",
        "How can I improve my",
        "Who was",
        "Which is better,",
        "Can you explain",
        "Can you help me",
        "Can you recommend",
        "Explain the difference between",
        "Describe the",
        "Discuss the impact of $topic on",
        "Compare",
        "List five",
        "Give me tips for",
        "Tell me about",
        "Suggest a",
        "Create a plan for",
        "Write a short story about",
        "Write a poem about",
        "Write an email to",
        "Write a blog post about",
        "Imagine that you are a",
        "Pretend to be",
        "I am planning to",
        "I need advice on",
        "I have a question about $topic. What",
        "I'm curious about $topic. How",
        "In $topic, what",
    ),
    "code": (
        "Write a Python function that",
        "Write a function to",
        "Write a Python program to",
        "Write a $language function that",
        "Implement a",
        "Given a list of $items, write a function that",
        "Given a string, return",
        "In $language, how do I",
        "Finish this function:\n\ndef $verb",
        "Fill in the body of the function below.\n\n```python\ndef $verb",
        "Please complete this code.\nfrom typing import List\n\n\ndef $verb",
        "Implement the following so that it does what its docstring says.\n\ndef $verb",
        "Find the bug in this code:\n\n```python\ndef $verb",
        'Write the missing code.\n\ndef ${verb}_$thing($items):\n    """\n    Given',
        'Here is a function and its documentation. Finish it.\n\ndef ${verb}_$thing(n):\n    """Return',
    ),
    "math": (
        "$name has $number",
        "$name buys $number",
        "$name earns $$$number",
        "$name spends $number",
        "$name and a friend share $number",
        "A $place has $number",
        "A $place sells",
        "There are $number",
        "A train travels $number",
        "If $number",
        "Solve this word problem step by step. $name",
        "Here is a math problem: $name has",
        "Solve for x:",
        "What is the probability",
        "Calculate the",
    ),
    "other": (
        "Summarize the following text:",
        "Summarize this news story in two sentences:",
        "Rewrite this sentence to be more formal:",
        "Correct the grammar in this paragraph:",
        "Translate into French:",
        "Translate into English:",
        "Classify the sentiment of this review:",
        "Extract the names and dates from this text, as JSON:",
        "Read the passage and answer the question.\n\nPassage:",
        "Here is a riddle:",
        'Turn this record into a sentence: {"name": "$name", "',
        "Reply with a JSON object that describes a $place. Use the keys",
    ),
}

# Openings in the languages that most traffic has besides English.
_OTHER_LANGUAGES = (
    *("请解释一下", "请写一段关于", "如何", "请用 Python 写一个函数"),
    *("次の文章を要約してください。", "日本語で教えてください。なぜ", "おすすめの"),
    *("다음 질문에 답해 주세요.", "Объясни, почему", "Напиши короткий рассказ про", "اشرح لي كيف", "कृपया समझाइए कि"),
    *("Explícame por qué", "¿Cómo puedo", "Peux-tu m'expliquer", "Écris un court texte sur"),
    *("Erkläre mir bitte, warum", "Wie kann ich", "Você pode me explicar", "Mi spieghi come"),
)

# A second turn takes no writing, and gives the head a long context with much to copy from.
_FOLLOW_UPS = {
    "chat": (
        "Can you give me a concrete example?",
        "What are the drawbacks?",
        "Tell me more about the first point.",
        "Rewrite your answer for a ten-year-old.",
        "Put the main points in a numbered list.",
        "How does that relate to $topic?",
        "Now write a short letter to $name about it.",
        "Give the same answer as JSON.",
        "Translate your answer into $tongue.",
    ),
    "code": (
        "Add comments to that code.",
        "Add a docstring and type hints.",
        "Write the same in $language.",
        "Now write tests for it.",
        "Show the whole function again, with a check for empty input.",
        "Explain how it works, line by line.",
    ),
    "math": (
        "Check your work step by step.",
        "What if the first number were $number? Solve it again.",
        "Write a similar problem about $name, and solve it.",
        "Write a Python program that calculates this.",
    ),
    "other": (
        "Make it shorter.",
        "Repeat my text with its mistakes corrected.",
        "List the key facts as JSON.",
        "Translate your answer into $tongue.",
    ),
}

_FILLERS = {
    "topic": "history physics biology economics music cooking travel medicine law philosophy sport film "
    "chemistry politics education art technology psychology geography business gardening literature",
    "language": "Python JavaScript Java C++ SQL Rust Go Bash",
    "thing": "digits pairs vowels primes values elements letters range",
    "tongue": "French German Spanish Chinese Japanese Russian",
    "items": "integers numbers strings words",
    "verb": "is count find get sum max remove sort check make split longest reverse",
    "name": "Maria Tom Aisha Ben Chen Sarah Omar Lucy John Priya Mark Emma Carlos Anna James Nina",
    "place": "school farm bakery shop library factory restaurant class",
    "number": "2 3 4 5 6 8 10 12 15 18 20 24 25 30 36 40 48 50 60 75 80 100 120 200",
}


class Opening(NamedTuple):
    workload: str
    text: str
    follow_up: str | None


def draw_opening(index: int, seed: int, vocab_size: int) -> Opening:
    """The start of conversation number `index`, for a target with this many tokens."""
    workload, rng = _CYCLE[index % len(_CYCLE)], random.Random(seed)

    def draw(templates: tuple[str, ...]) -> str:
        fillers = {name: rng.choice(words.split()) for name, words in _FILLERS.items()}
        return Template(rng.choice(templates)).substitute(fillers)

    if workload == "chat" and rng.random() < _OTHER_LANGUAGE_SHARES[vocab_size >= _MULTILINGUAL_VOCABULARY]:
        return Opening(workload, draw(_OTHER_LANGUAGES), None)
    text = draw(_OPENINGS[workload])
    return Opening(workload, text, draw(_FOLLOW_UPS[workload]) if rng.random() < FOLLOW_UP_SHARE else None)
