"""A form that a server asks for (client/elicitation, "Requested Schema"), filled in field by field."""

import re
from collections.abc import Callable
from datetime import date, datetime
from typing import Any, TypeVar

from msgspec import Raw

from bridge.cli import terminal
from bridge.cli.client.console import Console, NoAnswer
from bridge.cli.client.shapes import Shape, in_words, shapes_of, spelling
from bridge.cli.client.values import BadValue, typed
from bridge.protocol.raw_json import Fields, raw, value_of

T = TypeVar("T")

_ATTEMPTS = 10  # at one answer, so that endless wrong input ends
_YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_DAY = r"\d{4}-\d\d-\d\d"
# For each format: an example, a pattern, and a function that refuses a day or a time that does not exist.
_FORMATS: dict[str, tuple[str, str, Callable[[str], object]]] = {
    "email": ("name@example.com", r"[^@\s]+@[^@\s]+", str),
    "uri": ("https://example.com/", r"[A-Za-z][A-Za-z0-9+.-]*:\S+", str),
    "date": ("1999-12-31", _DAY, date.fromisoformat),
    "date-time": (
        "1999-12-31T23:59:00Z",
        _DAY + r"T\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)",
        datetime.fromisoformat,
    ),
}
# For each type of value: the keywords of its lower and upper bounds, and what they count.
_BOUNDS: dict[type, tuple[str, str, str]] = {
    str: ("minLength", "maxLength", " characters"),
    list: ("minItems", "maxItems", " choices"),
    int: ("minimum", "maximum", ""),
    float: ("minimum", "maximum", ""),
}


async def ask_until_good(console: Console, prompt: str, take: Callable[[str], T]) -> T:
    """Ask again for as long as `take` raises `BadValue`. Raises `NoAnswer`."""
    for _ in range(_ATTEMPTS):
        try:
            return take(await console.ask(prompt))
        except BadValue as why:
            console.say(terminal.plain(f"  Try again: {why}"))
    console.say(f"After {_ATTEMPTS} attempts, the question is cancelled.")
    raise NoAnswer("cancel")


def yes_or_no(text: str, default: bool | None = None) -> bool:
    if (answer := _YES_OR_NO.get(text.strip().lower()) if text.strip() else default) is None:
        raise BadValue("answer y or n.")
    return answer


async def fill_in(console: Console, schema: object) -> Fields:
    """The form's content. Raises `NoAnswer`."""
    form = shapes_of(schema, schema)[0]
    fields = [_Field(name, form) for name in form.properties]
    if not fields and not await ask_until_good(console, "Accept? [y/n]", yes_or_no):
        raise NoAnswer("decline")
    while True:
        for field in fields:
            await field.ask(console)
        # A person must be able to review and change the answers. A single line is reviewed as it is typed.
        if not console.is_terminal or len(fields) < 2:
            break
        prompt = "Send these answers? n goes through them again. [Y/n]"
        if await ask_until_good(console, prompt, lambda text: yes_or_no(text, default=True)):
            break
    return {field.name: field.value for field in fields if field.value is not None}


def _choices(shapes: list[Shape]) -> list[tuple[Any, str]]:
    """Each value with its title, from `enum`, the older `enumNames`, or `const` in a `oneOf` or `anyOf`."""
    found = []
    for shape in (shape for shape in shapes if shape.kind != "null"):
        if shape.choices is None:
            return []
        titles = [shape.schema.get("title")] if "const" in shape.schema else shape.schema.get("enumNames")
        titles = titles if isinstance(titles, list) and len(titles) == len(shape.choices) else shape.choices
        found += [
            (value, spelling(title or value)) for value, title in zip(shape.choices, titles, strict=True)
        ]
    return found


class _Field:
    """One field of a form. Its `value` starts as the default, and an empty line keeps it."""

    def __init__(self, name: str, form: Shape) -> None:
        self.name = name
        self._shapes = form.member(name) or []
        self._shape = next((each for each in self._shapes if each.kind != "null"), self._shapes[0])
        self._is_multiple = self._shape.kind == "array"
        self._choices = _choices(self._shape.item() if self._is_multiple else self._shapes)
        self._is_required = name in form.required
        own = form.properties[name] if isinstance(form.properties[name], dict) else {}
        self._title, self._description = own.get("title") or name, own.get("description")
        self.value = None if own.get("default") is None else raw(own["default"])

    async def ask(self, console: Console) -> None:
        if self._description:
            console.say(f"  {self._description}")
        for number, (value, title) in enumerate(self._choices, 1):
            both = title if title == spelling(value) else f"{title} ({spelling(value)})"
            console.say(terminal.plain(f"    {number}. {both}"))
        wanted = self._wanted if self._is_required or self.value else f"{self._wanted}, optional"
        now = value_of(self.value)
        kept = (
            "" if now is None else f" [{', '.join(map(spelling, now if isinstance(now, list) else [now]))}]"
        )
        self.value = await ask_until_good(console, f"{self._title} ({wanted}){kept}:", self._take)

    @property
    def _wanted(self) -> str:
        if self._choices:
            return "choose any, with commas" if self._is_multiple else "choose one"
        if self._shape.kind == "boolean":
            return "y/n"
        return self._format or in_words(self._shapes)

    @property
    def _format(self) -> str | None:
        return name if (name := str(self._shape.schema.get("format"))) in _FORMATS else None

    def _take(self, text: str) -> Raw | None:
        if not text.strip():
            if self.value is None and self._is_required:
                raise BadValue("this field is required.")
            return self.value
        value = self._typed(text)
        self._check(value_of(value))
        return value

    def _typed(self, text: str) -> Raw:
        if self._choices and self._is_multiple and not text.lstrip().startswith("["):
            is_one = any(text.strip() in (value, title) for value, title in self._choices)  # with a comma
            chosen = [self._choice(each) for each in ([text] if is_one else text.split(",")) if each.strip()]
            return raw([each for index, each in enumerate(chosen) if each not in chosen[:index]])
        if self._choices and not self._is_multiple:
            return raw(self._choice(text))
        if self._shape.kind == "boolean":
            return raw(yes_or_no(text))
        return typed(
            ["" if text == '""' else text if self._shape.kind == "string" else text.strip()], self._shapes
        )

    def _choice(self, text: str) -> Any:
        """The choice with this value, or else this title, or else this number."""
        text = text.strip()
        found = [value for value, _ in self._choices if spelling(value) == text]
        found += [
            v for v, title in self._choices if text.casefold() in (title.casefold(), spelling(v).casefold())
        ]
        found += [value for number, (value, _) in enumerate(self._choices, 1) if str(number) == text]
        if not found:
            raise BadValue(f"give a choice by its name or its number. {text[:60]!r} is neither.")
        return found[0]

    def _check(self, value: Any) -> None:
        if type(value) in _BOUNDS:
            low, high, unit = _BOUNDS[type(value)]
            size, least, most = len(value) if unit else value, *map(self._shape.schema.get, (low, high))
            if isinstance(least, int | float) and size < least:
                raise BadValue(f"this must be at least {least}{unit}.")
            if isinstance(most, int | float) and size > most:
                raise BadValue(f"this must be at most {most}{unit}.")
        if isinstance(value, str) and self._format:
            example, pattern, parse = _FORMATS[self._format]
            try:
                parse(value)
                is_good = re.fullmatch(pattern, value) is not None
            except ValueError:
                is_good = False
            if not is_good:
                raise BadValue(f"this must be like {example}")
