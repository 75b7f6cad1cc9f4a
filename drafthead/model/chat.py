"""Messages to token ids and back, by the target's own template. Data, eval and generation all use it."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from drafthead.runtime.errors import InputError, first_line, require

Message = Mapping[str, Any]

_SENTINEL = "DRAFTHEADSENTINEL"
_RESERVED_ARGUMENTS = frozenset(
    {"conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message"}
)


class Chat:
    """A target with no template, such as GPT-2, continues the messages' text as it stands."""

    def __init__(self, tokenizer: Any, end_tokens: frozenset[int], template_args: Mapping[str, Any]) -> None:
        reserved = sorted(_RESERVED_ARGUMENTS & template_args.keys())
        require(not reserved, f"Remove {', '.join(reserved)} from the template arguments: drafthead sets it.")
        self.tokenizer, self.end_tokens, self.template_args = tokenizer, end_tokens, dict(template_args)
        self.has_template = bool(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder
        self.control_tokens = frozenset(token for token in added if added[token].special) | end_tokens

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """What the target reads before it replies to `messages`."""
        return self._encode_rendered(self._render(messages, for_reply=True))

    def user_opening(self, text: str) -> list[int]:
        """A conversation cut off inside its first user turn, for the target to go on as the user."""
        rendered = self._render([{"role": "user", "content": _SENTINEL}], for_reply=True)
        require(_SENTINEL in rendered, "The target's chat template leaves out the user's text.")
        return self._encode_rendered(rendered.partition(_SENTINEL)[0] + text)

    def reply(self, messages: Sequence[Message], text: str) -> list[int]:
        """The tokens that the target would have written, had it answered `messages` with `text`."""
        if not self.has_template:
            return self._encode(text) + sorted(self.end_tokens)[:1]
        prompt = self._render(messages, for_reply=True)
        whole = self._render([*messages, {"role": "assistant", "content": text}], for_reply=False)
        if whole.startswith(prompt):
            written = whole.removeprefix(prompt)
        else:  # the template rewrites finished turns, so take only its end marker
            marked = self._render([*messages, {"role": "assistant", "content": _SENTINEL}], for_reply=False)
            if prompt.rstrip().endswith("<think>"):
                text = text.removeprefix("<think>").lstrip("\n")
            written = text + marked.partition(_SENTINEL)[2]
        tokens = self._encode(written)
        # Templates put separators, or a second end token, after the one at which the target stops.
        last = next((at for at, token in enumerate(tokens) if token in self.end_tokens), len(tokens))
        return tokens[: last + 1]

    def text(self, tokens: Sequence[int]) -> str:
        shown = [token for token in tokens if token not in self.end_tokens]
        return str(self.tokenizer.decode(shown, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _encode_rendered(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=not self.has_template)  # a template writes its own BOS

    def _render(self, messages: Sequence[Message], for_reply: bool) -> str:
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=for_reply, **self.template_args
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            if [message["role"] for message in messages[:2]] == ["system", "user"]:  # some have no such role
                folded = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
                return self._render([folded, *messages[2:]], for_reply)
            raise InputError(f"The target's chat template refuses the messages: {first_line(error)}.") from error
