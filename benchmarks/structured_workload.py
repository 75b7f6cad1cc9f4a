"""Twenty tasks that applications give with a JSON schema, and prompts for them that are put together from a seed."""

import random
from typing import Any

Schema = dict[str, Any]

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
DATE, EMAIL = ({"type": "string", "format": kind} for kind in ("date", "email"))


def record(*optional: str, **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def one_of(*values: str) -> Schema:
    return {"type": "string", "enum": list(values)}


def several(items: Schema, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


def within(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


_WORDS = {
    "name": "Maria Lopez|John Carter|Aiko Tanaka|Omar Haddad|Emily Clark|Piotr Nowak|Grace Okafor|Liam Murphy",
    "other": "Sarah|David|Priya|Tom|Elena|Marcus|Nina|Victor",
    "city": "Lisbon|Toronto|Osaka|Nairobi|Denver|Hamburg|Melbourne|Lima",
    "place": "Paris|New York|Rome|Seoul|Cairo|Chicago|Madrid|Oslo",
    "job": "nurse|software engineer|teacher|chef|accountant|architect|pilot|journalist",
    "company": "Northwind Traders|Acme Robotics|Blue River Bank|Helios Energy|Orbit Media|Greenleaf Foods",
    "product": "wireless mouse|coffee maker|desk lamp|pair of running shoes|backpack|phone case|blender|monitor",
    "opinion": "works perfectly and arrived early|broke after two days|is fine, but a little expensive|"
    "is the best purchase I have made this year|was not what the picture showed",
    "problem": "I was charged twice for my order|the app crashes when I log in|my parcel has not arrived|"
    "I cannot reset my password|the invoice has the wrong address",
    "dish": "pancakes|tomato soup|fried rice|guacamole|an omelette|banana bread|pasta with pesto|lemonade",
    "topic": "photosynthesis|inflation|black holes|vaccines|the water cycle|machine learning|volcanoes|democracy",
    "book": "Pride and Prejudice|Moby Dick|1984|The Hobbit|Frankenstein|Dracula|The Great Gatsby|Jane Eyre",
    "task": "reverses a string|adds two numbers|tests whether a number is even|finds the largest item of a list",
    "level": "ERROR|WARNING|INFO",
    "service": "payments|auth|search|gateway|mailer",
    "event": "connection timed out|disk is almost full|user logged in|cache was cleared",
}
_ADDRESS = record(street=TEXT, city=TEXT, postal_code={"type": "string", "pattern": "^[0-9]{5}$"})
_WEATHER = record(name={"const": "get_weather"}, arguments=record(city=TEXT, unit=one_of("celsius", "fahrenheit")))
_SEARCH = record(name={"const": "web_search"}, arguments=record(query=TEXT, max_results=within(1, 10)))

TASKS: dict[str, tuple[str, Schema]] = {
    "person": (
        "Extract the person: {name} is a {age}-year-old {job} who lives in {city}.",
        record(name=TEXT, age=WHOLE, occupation=TEXT, city=TEXT),
    ),
    "sentiment": (
        "Classify this review: The {product} {opinion}.",
        record(sentiment=one_of("positive", "neutral", "negative"), confidence=NUMBER | {"minimum": 0, "maximum": 1}),
    ),
    "ticket": (
        "File a support ticket for this message from {name}: Hello, {problem}. Please help.",
        record(
            category=one_of("billing", "technical", "shipping", "account"),
            priority=one_of("low", "medium", "high"),
            summary=TEXT,
            needs_human=FLAG,
        ),
    ),
    "meeting": (
        "Make a calendar event: {name} and {other} meet in {city} on {date} to plan the budget.",
        record(title=TEXT, date=DATE, location=TEXT, participants=several(TEXT, 4)),
    ),
    "order": (
        "Extract order {number}: {count} of the {product} at ${age} each, for {name}.",
        record(order_id=WHOLE, customer=TEXT, items=several(record(product=TEXT, quantity=WHOLE, price=NUMBER), 3)),
    ),
    "contact": (
        "Extract the contact: {name}, {email}, {count} Park Road, {city} {number}.",
        record(full_name=TEXT, email=EMAIL, address={"$ref": "#/$defs/address"}) | {"$defs": {"address": _ADDRESS}},
    ),
    "tool": ("Choose a tool for: What is the weather in {city} today?", {"anyOf": [_WEATHER, _SEARCH]}),
    "flight": (
        "Book this: {count} seats from {city} to {place} on {date}, one way.",
        record(
            origin=TEXT,
            destination=TEXT,
            departure_date=DATE,
            return_date={"anyOf": [DATE, {"type": "null"}]},
            passengers=within(1, 9),
            cabin=one_of("economy", "business", "first"),
        ),
    ),
    "recipe": ("Give a short recipe for {dish}.", record(title=TEXT, ingredients=several(TEXT, 5), minutes=WHOLE)),
    "explanation": ("Explain {topic} in one sentence.", record(answer=TEXT)),
    "arithmetic": (
        "{other} has {age} apples and buys {count} more. How many are there now? Show the steps.",
        record(steps=several(record(explanation=TEXT, output=TEXT), 2), final_answer=NUMBER),
    ),
    "entities": (
        "List the named entities: {name} left {company} and moved to {city}.",
        record(entities=several(record(text=TEXT, type=one_of("person", "organization", "location")), 3)),
    ),
    "book": (
        "Describe the book {book}.",
        record("year", title=TEXT, author=TEXT, year=within(1500, 2030), genres=several(TEXT, 3)),
    ),
    "moderation": (
        "Moderate this comment: The {product} {opinion}, and {other} should know it.",
        record(flagged=FLAG, categories=record(spam=FLAG, harassment=FLAG, violence=FLAG), reason=TEXT),
    ),
    "log": (
        "Parse this log line: {date} {level} [{service}] {event} (code {number})",
        record(date=DATE, level=one_of("INFO", "WARNING", "ERROR"), service=TEXT, message=TEXT, code=WHOLE),
    ),
    "quiz": (
        "Write a multiple-choice question about {topic}.",
        record(question=TEXT, options=several(TEXT | {"maxLength": 60}, 4), correct_index=within(0, 3)),
    ),
    "code": ("Write a Python function that {task}.", record(function_name=TEXT, code=TEXT)),
    "email": (
        "Write a short email from {other} to {name}, to say that {problem}.",
        record(recipient=TEXT, subject=TEXT, body=TEXT | {"maxLength": 300}),
    ),
    "keywords": ("Give five keywords for an article about {topic}.", several(TEXT, 5)),
    "any object": ("Describe {name}, a {job} at {company} in {city}.", {"type": "object"}),
}


def workload(count: int, seed: int) -> list[tuple[str, str, Schema]]:
    """The task, the prompt and the schema of each request. The tasks take turns."""
    luck, requests = random.Random(seed), []
    for index in range(count):
        task = list(TASKS)[index % len(TASKS)]
        words = {key: luck.choice(values.split("|")) for key, values in _WORDS.items()}
        words["email"] = f"{words['name'].lower().replace(' ', '.')}@example.com"
        words["date"] = f"2026-{luck.randint(1, 12):02}-{luck.randint(1, 28):02}"
        numbers = {"age": luck.randint(18, 80), "count": luck.randint(2, 9), "number": luck.randint(10_000, 99_999)}
        template, schema = TASKS[task]
        requests.append((task, f"{template.format(**words, **numbers)} Answer in JSON.", schema))
    return requests
