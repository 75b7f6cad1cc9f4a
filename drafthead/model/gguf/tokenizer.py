"""A transformers tokenizer that splits text as llama.cpp does for a GGUF file, and the file's end tokens."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from drafthead.runtime.errors import InputError, require
from drafthead.runtime.progress import warn

_SPACE = "▁"  # SentencePiece's
_PADDING = re.compile(r"\[PAD\d+\]")  # what converters call a row of the embedding that stands for no text
_LONGEST_MERGE = 256  # characters; the work for a token grows with the square of its length


class _Splitting(NamedTuple):
    """What `tokenizer.ggml.pre` stands for: a file only names its way to split text before merging."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a piece that is a token is taken without merging
    adds_start: bool = False  # unless the file says otherwise


_SUFFIX = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _SUFFIX + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _SUFFIX + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _BLANKS
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"  # llama.cpp knows the case of ASCII letters only
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama3 llama-v3 llama-bpe falcon3": _Splitting((_LLAMA3,), whole_words=True, adds_start=True),
        "dbrx smaug-bpe": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Splitting((_QWEN2,)),
        "qwen35": _Splitting((_QWEN35,)),
        "tekken": _Splitting((_TEKKEN,), whole_words=True, adds_start=True),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "gpt-2 olmo": _Splitting((_GPT2,)),
    }.items()
    for name in names.split()
}
# A file names one or two end tokens, and llama.cpp knows the others by their texts.
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "</s>"),
    *("<end_of_utterance>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|fim_pad|>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
}


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any], rows: int, subject: str) -> None:
        """`rows` are those of the embedding."""
        self._metadata, self._subject = metadata, subject
        self._is_sentencepiece = (model := self._get("model")) == "llama"
        self._splitting = _SPLITTINGS.get(str(self._get("pre"))) if model == "gpt2" else None
        require(
            self._is_sentencepiece or self._splitting,
            f"{subject} has a tokenizer that drafthead does not know: tokenizer.ggml.model is {model!r:.40}, and "
            f"tokenizer.ggml.pre is {self._get('pre')!r:.40}. Use a newer conversion, or the original checkpoint.",
        )
        self._texts: list[str] = self._list("tokens", str, rows)
        self._types: list[int] = self._list("token_type", int, rows, [int(TokenType.NORMAL)] * rows)

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _list(self, key: str, kind: type, length: int | None = None, default: Any = None) -> list[Any]:
        values = self._get(key, default)
        if not (isinstance(values, list) and values and type(values[0]) is kind and length in (None, len(values))):
            raise InputError(f"{self._subject} has no tokenizer.ggml.{key} that fits its embedding. Convert it again.")
        return values

    def token(self, name: str) -> int | None:
        """The id of a named token, such as "bos"."""
        defaults = {"unknown": 0, "bos": 1, "eos": 2} if self._is_sentencepiece else {}
        token = self._get(f"{name}_token_id", defaults.get(name))
        return token if type(token) is int and 0 <= token < len(self._texts) else None

    @cached_property
    def _marked(self) -> dict[int, bool]:
        """The tokens that are matched whole before any splitting, and whether each is a control token."""
        control, normal, whole = (TokenType.CONTROL, TokenType.UNKNOWN), int(TokenType.NORMAL), TokenType.USER_DEFINED
        return {
            token: kind in control or (kind == whole and text in _END_TEXTS)
            for token, (text, kind) in enumerate(zip(self._texts, self._types, strict=True))
            if text in _END_TEXTS or (kind != normal and (kind in control or kind == whole))
        }

    @property
    def end_tokens(self) -> list[int]:
        """Unlike in llama.cpp, an ordinary token ends nothing by its text alone. Qwen has `</s>`, as a tag of HTML."""
        known = [token for token, is_control in self._marked.items() if is_control and self._texts[token] in _END_TEXTS]
        return sorted({*known, *(token for token in map(self.token, _END_KEYS) if token is not None)})

    @cached_property
    def ids(self) -> dict[str, int]:
        """Without the padding, so that it equals the vocabulary of the original model's tokenizer."""
        ids = {text: token for token, text in enumerate(self._texts)}
        require(len(ids) == len(self._texts), f"{self._subject} has one token twice. Download or convert it again.")
        for text in [text for text in ids if text.startswith("[PAD") and _PADDING.fullmatch(text)]:
            if self._types[ids[text]] != TokenType.CONTROL:
                del ids[text]
        return ids

    def tokenizer(self) -> Any:
        # transformers copies the backend that it is given, which takes as long as building it. So it gets an empty one.
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
        backend = tokenizer.backend_tokenizer
        (self._set_sentencepiece if self._is_sentencepiece else self._set_byte_level)(backend)
        marked = {self._texts[token]: is_control for token, is_control in self._marked.items()}
        backend.add_tokens(
            [AddedToken(text, special=each, normalized=False) for text, each in marked.items() if text in self.ids]
        )
        for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
            if (token := self.token(theirs)) is not None and self._texts[token] in self.ids:
                setattr(tokenizer, f"{ours}_token", self._texts[token])
        adds_start = self._splitting.adds_start if self._splitting else True
        tokenizer.add_bos_token = bool(self._get("add_bos_token", adds_start))
        tokenizer.chat_template = self._chat_template(tokenizer.bos_token if tokenizer.add_bos_token else None)
        return tokenizer

    def _chat_template(self, start: str | None) -> str | dict[str, str] | None:
        """llama.cpp adds the start token to a prompt whose template writes none."""
        templates = {}
        for name, key in (("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")):
            if isinstance(text := self._metadata.get(key), str) and text:
                lacks_start = start and "bos_token" not in text and start not in text
                templates[name] = "{{ bos_token }}" + text if lacks_start else text
        return templates if len(templates) > 1 else templates.get("default")

    def _set_byte_level(self, backend: Any) -> None:
        assert self._splitting
        ids, merges = self.ids, [tuple(merge.split(" ", 1)) for merge in self._list("merges", str)]
        require(  # the tokenizers library can panic at such a merge
            all(len(pair) == 2 and pair[0] + pair[1] in ids for pair in merges),
            f"{self._subject} has a merge whose result is no token. Download or convert it again.",
        )
        backend.model = models.BPE(ids, merges, ignore_merges=self._splitting.whole_words)
        steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self._splitting.patterns]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        # A byte that has no token is dropped, and llama.cpp merges nothing across it.
        if missing := sorted(set(pre_tokenizers.ByteLevel.alphabet()) - self.ids.keys()):
            steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, missing))), "removed"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()

    def _set_sentencepiece(self, backend: Any) -> None:
        """SentencePiece joins the neighbours that make the token of the best score, so the scores order the merges."""
        ids, scores = self.ids, self._list("scores", float, len(self._texts))
        if len({score for score, kind in zip(scores, self._types, strict=True) if kind == TokenType.NORMAL}) == 1:
            warn(
                f"{self._subject} was converted without its tokenizer's scores. Tokens are merged in the order of "
                "their ids, so a text may be split otherwise than in llama.cpp."
            )
            scores = list(range(0, -len(scores), -1))
        # Among equal scores, which runs of spaces have, the leftmost pair wins. That is the one that has grown longest.
        ranked = sorted(
            (-scores[token], -cut, token, text)
            for text, token in ids.items()
            if token not in self._marked and len(text) <= _LONGEST_MERGE
            for cut in range(1, len(text))
            if text[:cut] in ids and text[cut:] in ids
        )
        merges, unknown = [(text[:-cut], text[-cut:]) for _, cut, _, text in ranked], self.token("unknown")
        unknown_text = None if unknown is None else self._texts[unknown]
        backend.model = models.BPE(ids, merges, unk_token=unknown_text, byte_fallback=True)
        encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
        decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", True):
            encoding.insert(0, normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
