"""First words for the prompts that a target writes itself. Left alone, it would write small talk."""

import random
from string import Template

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
    ),
}

_FILLERS = {
    "topic": "history physics biology economics music cooking travel medicine law philosophy sport film "
    "chemistry politics education art technology psychology geography business gardening literature",
    "language": "Python JavaScript Java C++ SQL Rust Go Bash",
    "items": "integers numbers strings words",
    "verb": "is count find get sum max remove sort check make split longest reverse",
    "name": "Maria Tom Aisha Ben Chen Sarah Omar Lucy John Priya Mark Emma Carlos Anna James Nina",
    "place": "school farm bakery shop library factory restaurant class",
    "number": "2 3 4 5 6 8 10 12 15 18 20 24 25 30 36 40 48 50 60 75 80 100 120 200",
}


def draw_opening(index: int, seed: int) -> tuple[str, str]:
    """The workload and the first words of prompt number `index`."""
    workload, chance = _CYCLE[index % len(_CYCLE)], random.Random(seed)
    fillers = {name: chance.choice(words.split()) for name, words in _FILLERS.items()}
    return workload, Template(chance.choice(_OPENINGS[workload])).substitute(fillers)
