"""The fields of a rule that decide which record a request meets."""

import json
from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import sha256
from typing import Literal, Self

from proxy.core.paths import PathPattern
from proxy.core.selectors import VOUCHED, WHOLE_PATH, Selector

KeyFormat = Literal["any", "uuid", "uuid4"]
KeySpelling = Literal["exact", "lenient"]
UniqueKeys = Literal["never", "uuids", "always"]

_SELECTOR_FIELDS = ("key", "scope", "namespace")


@dataclass(frozen=True)
class Keying:
    key: tuple[Selector, ...]
    scope: tuple[Selector, ...]
    namespace: tuple[Selector, ...] = ()
    format: KeyFormat = "any"
    key_spelling: KeySpelling = "exact"
    unique_keys: UniqueKeys = "never"

    @cached_property
    def scope_parts(self) -> dict[str, Selector]:
        """The selectors of the scope digest, in an order that the file cannot change."""
        return {str(each): each for each in sorted({*self.scope, *self.namespace})}

    @cached_property
    def namespace_parts(self) -> dict[str, Selector]:
        return {str(each): each for each in sorted(set(self.namespace))}

    @cached_property
    def selectors(self) -> frozenset[Selector]:
        return frozenset({*self.key, *self.scope, *self.namespace})

    @cached_property
    def body_fields(self) -> tuple[str, ...]:
        return tuple(sorted(each.name for each in self.selectors if each.source == "body"))

    @cached_property
    def vouched_selectors(self) -> tuple[Selector, ...]:
        return tuple(sorted(each for each in self.selectors if each.source in VOUCHED))

    def spelled_out(self) -> dict[str, str]:
        """Each field as a file would have it."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {
            name: value
            if isinstance(value, str)
            else f"[{', '.join(map(str, sorted(set(value))))}]"
            for name, value in values.items()
        }

    @classmethod
    def from_stored(cls, stored: str) -> Self:
        members = json.loads(stored)
        for entry in list(members["scope"]):
            name, _, value = entry.partition("=")
            if name in ("key_spelling", "unique_keys"):
                members["scope"].remove(entry)
                members[name] = value
        for name in _SELECTOR_FIELDS:
            members[name] = tuple(map(_unspelled, members[name]))
        return cls(**members)

    @staticmethod
    def path_places(stored: str) -> list[tuple[str, str]]:
        """The name and place of each `path:` selector in a stored scheme."""
        members = json.loads(stored)
        texts = (each for name in _SELECTOR_FIELDS for each in members[name])
        places = (
            each.removeprefix("path:").partition("@") for each in texts if each[:5] == "path:"
        )
        return [(name, place) for name, _, place in places if name != WHOLE_PATH.name]

    def stored(self, pattern: PathPattern) -> str:
        """The JSON that the database keeps. Records bear its digest, so it must never change.

        That is why `key_spelling` and `unique_keys`, which came later, stand inside `scope`.
        """

        def listed(selectors: tuple[Selector, ...]) -> list[str]:
            return sorted(spelled(each, pattern) for each in set(selectors))

        scope = listed(self.scope)
        if self.key_spelling != "exact":
            scope.append(f"key_spelling={self.key_spelling}")
        if self.unique_keys != "never":
            scope.append(f"unique_keys={self.unique_keys}")
        return json.dumps(
            {
                "key": listed(self.key),
                "scope": scope,
                "namespace": listed(self.namespace),
                "format": self.format,
            }
        )


def mark_of(stored: str) -> str:
    """What a record bears of the keying that claimed it."""
    return sha256(stored.encode()).hexdigest()[:8]


def spelled(selector: Selector, pattern: PathPattern) -> str:
    """A text that changes whenever the selector comes to read another value."""
    if selector.source == "path":
        return f"{selector}@{pattern.place_of(selector.name)}"
    return str(selector)


def _unspelled(text: str) -> Selector:
    source, _, name = text.partition(":")
    return Selector(source, name.partition("@")[0] if source == "path" else name)
