"""Values as people type them on a command line: TOML, Python, JSON or a mix, with few quotes."""

import contextlib
import math
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

from forge.core import extent
from forge.core.errors import InputError, brief

_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_BOOLEANS = {"true": True, "false": False}
_NOTHING = ("None", "null", "Null", "NULL")
_DIGITS = r"\d+(?:_\d+)*"
_INTEGER = re.compile(rf"[+-]?(?:{_DIGITS}|0x[\da-f]+|0o[0-7]+|0b[01]+)", re.IGNORECASE)
_FLOAT = re.compile(
    rf"[+-]?(?:(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?\d+)?|inf|infinity|nan)",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*+"|'[^']*+'|'(?:[^'\\]|\\.)*+')\s*(?=[,:=\])}]|$)""")
_WORD = re.compile(r"(?:[^,\[\](){}]|\[[^\[\]]*+\]|\([^()]*+\)|\{[^{}]*+\})*+")
_KEY = re.compile(r"[^,:=\[\](){}]*")
_SPACE = re.compile(r"\s*")


class Word(str):
    """Text that was typed without quotes. What it means depends on who reads it, as with `no`."""


def read_value(name: str, text: str) -> Any:
    """The value that `text` means, for a setting of unknown type. Bare text gives a `Word`."""
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return _toml(name, text)
    if "," in text and not text.startswith(("'", '"', *_CLOSERS)):
        _refuse_unbracketed(name, text, r"\s*,\s*")
    return _Reader(name, text, _meaning).whole()


def read_words(name: str, text: str) -> Any:
    """Only lists and quotes are read. The rest stays text, for a setting that knows its type."""
    if not text.startswith(("[", "(", '"', "'")):
        return text
    return _Reader(name, text, lambda name, word: word).whole()


def split_values(name: str, text: str) -> list[str]:
    """The parts between the commas that are in no brackets and no quotes, as they were typed."""
    parts, start, at, depth, may_quote = [], 0, 0, 0, True
    while at < len(text):
        if may_quote and text[at] in "'\"":
            if not (quoted := _QUOTED.match(text, at)):
                raise InputError(f"{name}: a quote in {brief(text)} does not end with its value.")
            at = quoted.end()
            continue
        letter = text[at]
        depth = max(depth + (letter in _CLOSERS) - (letter in _CLOSERS.values()), 0)
        if letter == "," and not depth:
            parts.append(text[start:at].strip())
            start = at + 1
        if not letter.isspace():
            may_quote = letter in ",[({" or (depth > 0 and letter in ":=")
        at += 1
    if depth:
        raise InputError(f"{name}: a bracket in {brief(text)} is not closed.")
    return [*parts, text[start:].strip()]


class _Reader:
    """Reads brackets and quotes. What a bare word means is up to `meaning`."""

    def __init__(self, name: str, text: str, meaning: Callable[[str, str], Any]) -> None:
        self._name, self._text, self._meaning, self._at = name, text, meaning, 0

    def whole(self) -> Any:
        text = self._text
        if _QUOTED.fullmatch(text):
            return self._value(0)
        word = _WORD.fullmatch(text) and text[-1:] != _CLOSERS.get(text[:1])  # As `{id}.txt` is.
        if word or not text.startswith(tuple(_CLOSERS)):
            return self._meaning(self._name, text)
        value = self._value(0)
        if self._at < len(text):
            raise self._unexpected("nothing more")
        return value

    def _value(self, depth: int) -> Any:
        if depth > extent.DEEPEST:
            raise extent.too_deep(self._name)
        if self._skip("{"):
            return self._table(depth)
        if self._skip("["):
            return [self._value(depth + 1) for _ in self._items("]")]
        if self._skip("("):
            items = [self._value(depth + 1) for _ in self._items(")")]
            if len(items) == 1 and not self._text[: self._at - 1].rstrip().endswith(","):
                raise _ambiguous(
                    self._name, self._text, "Write a list of one as [x], and a tuple as (x,)"
                )
            return tuple(items)
        if quoted := self._take(_QUOTED):
            return _unquoted(self._name, quoted)
        if not (word := self._take(_WORD)) or word.startswith(("'", '"')):
            raise self._unexpected("a closing quote" if word else "a value")
        if self._meaning is _meaning:
            _refuse_unbracketed(self._name, word, r"[\s;]+")
        return self._meaning(self._name, word)

    def _table(self, depth: int) -> dict[Any, Any]:
        table = {}
        for _ in self._items("}"):
            quoted = self._take(_QUOTED)
            key: Any = _unquoted(self._name, quoted) if quoted else self._take(_KEY)
            if not ((quoted or key) and (self._skip(":") or self._skip("="))):
                raise self._unexpected("name: value")
            if not quoted and _is_literal(key):
                key = _meaning(self._name, key)
            if key in table:
                raise InputError(f"{self._name} gives {brief(key)} twice.")
            table[key] = self._value(depth + 1)
        return table

    def _items(self, closer: str) -> Iterator[None]:
        """Pauses wherever an item is to be read."""
        while not self._skip(closer):
            yield
            if not (self._skip(",") or self._text.startswith(closer, self._at)):
                raise self._unexpected(f"a comma or {closer}")

    def _skip(self, mark: str) -> bool:
        self._take(_SPACE)
        if found := self._text.startswith(mark, self._at):
            self._at += 1
        return found

    def _take(self, pattern: re.Pattern[str]) -> str:
        if (match := pattern.match(self._text, self._at)) is None:
            return ""
        self._at = match.end()
        return match[0].strip()

    def _unexpected(self, wanted: str) -> InputError:
        return InputError(
            f"{self._name}: expected {wanted} at character {self._at + 1} of "
            f"{brief(self._text)}. If it is text, put it in quotes that the shell keeps."
        )


def _meaning(name: str, word: str) -> Any:
    lower, number = word.lower(), word.replace("\N{MINUS SIGN}", "-")
    if lower in _BOOLEANS:
        return _BOOLEANS[lower]
    if re.fullmatch(r"[+-]?0[\d_]*\d", number):
        raise _ambiguous(name, word, "Write a number without its leading zeros")
    if _INTEGER.fullmatch(number):
        return extent.parse(name, number, lambda digits: int(digits, 0))
    if _FLOAT.fullmatch(number):
        return _float(name, number)
    return None if word in _NOTHING else Word(word)


def _float(name: str, text: str) -> float:
    if math.isinf(number := float(text)) and "inf" not in text.lower():
        raise InputError(f"{name} holds too large a number: {brief(text)}.")
    return number


def _toml(name: str, text: str) -> Any:
    def loads(line: str) -> Any:
        return tomllib.loads(line, parse_float=lambda number: _float(name, number))["value"]

    return extent.parse(name, f"value = {text}", loads)


def _unquoted(name: str, quoted: str) -> str:
    try:
        return _toml(name, quoted)
    except tomllib.TOMLDecodeError:  # As with "C:\data", or Python's 'it\'s'.
        return quoted[1:-1].replace(f"\\{quoted[0]}", quoted[0])


def _is_literal(word: str) -> bool:
    return word.lower() in _BOOLEANS or bool(_FLOAT.fullmatch(word))


def _refuse_unbracketed(name: str, text: str, separator: str) -> None:
    words = [word for word in re.split(separator, text) if word]
    if words and words != [text] and all(map(_is_literal, words)):
        raise _ambiguous(name, text, "Write a list as [1, 5], and a number as 1.5 or 1500")


def _ambiguous(name: str, text: str, advice: str) -> InputError:
    return InputError(
        f"{name}: {brief(text)} is ambiguous. {advice}. "
        "If it is text, put it in quotes that the shell keeps."
    )
