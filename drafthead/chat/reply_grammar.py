"""The grammar of a chat reply in llguidance's Lark: free reasoning, if the target reasons, and then JSON or tool calls.

llguidance's lexer is greedy and never backtracks, which decides how the texts here are cut into lexemes.
"""

import json
import re
from collections.abc import Callable, Mapping

from drafthead.chat.chat import Chat
from drafthead.chat.reply_format import TAG, ReplyFormat, reply_format, units

_ANY = "ANY: /(?s:.*)/"
# A call that begins like a JSON answer must be cut where the answer is, or the longer lexeme would rule that out.
_LEXEME = re.compile(r'"[^"]*"|[:,] |\{|[^"{]+|"')


class ReplyGrammar:
    def __init__(
        self, chat: Chat, prompt: str, is_special: Callable[[int], bool], form: ReplyFormat | None = None
    ) -> None:
        """`is_special` tells the tokens that no text in a grammar can match. `form` replaces the template's own."""
        self._form = form or reply_format(chat)
        self._start = self._form.start_after(prompt)
        self._special = {text: token for text, token in self._form.added_tokens(chat).items() if is_special(token)}
        self._rules: dict[str, str] = {}

    def lark(
        self,
        content: str | None,
        tools: Mapping[str, str] | None = None,
        must_call: bool = False,
        parallel: bool = False,
    ) -> str:
        """`content` and the values of `tools` are expressions such as `%json {...}`. No `content` is any text."""
        tools = tools or {}
        form, self._rules = self._form, {}
        answer_opening = self._markup(form.answer_opening if self._start != "answer" else "")
        is_free = not (content or must_call)
        if is_free and not form.answer_opening:
            answer = self._text_or_calls(tools, parallel)
        else:
            options = [] if must_call else [f"{answer_opening} {self._rule('content', content or 'ANY')}"]
            answer = " | ".join([*options, self._calls(tools, parallel)] if tools else options)
        reasoning = ""
        if self._start != "answer":
            reasoning = self._until("reasoning", form.reasoning_closing.strip())
            reasoning += " /[ \\n]{1,4}/?" * (not is_free and not form.answer_opening)
        if self._start == "turn":
            reasoning = f"({self._markup(form.reasoning_opening.strip())} {reasoning})?"
        rules = (f"{name}: {body}" for name, body in self._rules.items())
        return "\n".join([f"start: {reasoning} ({answer})", *rules, _ANY])

    def _text_or_calls(self, tools: Mapping[str, str], parallel: bool) -> str:
        """Any text, in which the first sign of a call commits the reply to a valid one."""
        assert self._form.calls
        opening = self._form.calls.opening.lstrip()
        if not (tag := TAG.search(opening)):  # such a call counts only at the start
            text = self._rule("TEXT", f"ANY & ~(/\\s*/ {_literal(units(opening)[0])} ANY)")
            return f"{text} | {self._calls(tools, parallel)}"
        calls = self._calls(tools, parallel, opening[tag.end() :])
        return f"{self._without('TEXT', tag[0])} | {self._until('text', tag[0])} {calls}"

    def _calls(self, tools: Mapping[str, str], parallel: bool, opening: str | None = None) -> str:
        form, calls = self._form, self._form.calls
        assert calls
        opening = calls.opening if opening is None else opening
        quote = '"' * opening.endswith('"')
        arguments = {name: self._rule(f"arguments_{number}", rule) for number, (name, rule) in enumerate(tools.items())}

        def any_call(rule: str, before_arguments: str) -> str:
            options = (f"{self._markup(quote + name + before_arguments)} {each}" for name, each in arguments.items())
            return self._rule(rule, " | ".join(options))

        first = f"{self._markup(opening.removesuffix(quote))} {any_call('call', calls.before_arguments)}"
        if form.answer_opening:
            # The fields of a channel's header come in either order, and models prefer another than their templates.
            channel = "".join(units(calls.before_arguments)[:2])
            if channel.startswith(units(form.answer_opening)[0]):
                rest = any_call("call_in_channel", calls.before_arguments.removeprefix(channel))
                first = f"({first} | {self._markup(channel + opening.removesuffix(quote))} {rest})"
            if self._start == "answer":  # the prompt has opened another channel, which the reply must close first
                first = f"{self._markup(form.reasoning_closing)} {first}"
        later = f"({self._markup(calls.between.removesuffix(quote))} call)*" if parallel and calls.between else ""
        return f"{first} {later} {self._markup(calls.closing)}"

    def _until(self, name: str, markup: str) -> str:
        """Any text, and then `markup`."""
        first, *rest = units(markup)
        if first in self._special:
            return f"{self._without(name.upper(), first)} {self._markup(markup)}"
        first, rest = (first, rest) if TAG.fullmatch(first) else (markup, [])
        self._rule(f"{name}[lazy]", f"ANY {_literal(first)}")
        return f"{name} {self._markup(''.join(rest))}"

    def _without(self, name: str, text: str) -> str:
        """Any text without `text`. The parser would take a special token that is spelled out for the token itself."""
        return self._rule(name, f"ANY & ~(ANY {_literal(text)} ANY)")

    def _markup(self, text: str) -> str:
        special = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        parts = re.split(f"({special})", text) if special else [text]
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else " ".join(map(_literal, _LEXEME.findall(part)))
            for part in parts
        )

    def _rule(self, name: str, body: str) -> str:
        self._rules[name] = body
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
