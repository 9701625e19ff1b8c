"""The fields of a rule that decide which record a request meets. Changing one forgets keys."""

import json
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Literal

from proxy.core.paths import PathPattern
from proxy.core.selectors import Selector

KeyFormat = Literal["any", "uuid", "uuid4"]
KeySpelling = Literal["exact", "lenient"]
UniqueKeys = Literal["never", "uuids", "always"]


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

    def stored(self, pattern: PathPattern) -> str:
        """The keying as JSON. Records bear a digest of these bytes, so they must never change.

        That is why `key_spelling` and `unique_keys`, which came later, are spelled as more of
        `scope`, and only if they differ from what earlier records were claimed under.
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
