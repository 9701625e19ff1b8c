"""A rule is built in layers: its route, the file's defaults, and the preset's defaults."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from proxy.config.document import Document
from proxy.config.faults import Fault, Location, Place
from proxy.rules.rule import RouteFields, Rule, RuleFields

_BUILT_IN = dict(RuleFields())


@dataclass(frozen=True)
class Layer:
    document: Document
    location: Location
    written: dict[str, Any]
    values: dict[str, Any]  # the fields of `written` that are valid, parsed

    @classmethod
    def implied(cls, source: str, written: dict[str, Any]) -> Self:
        """One that stands in no file. `source` is what `check` says of its origin."""
        fields = (RouteFields if "path" in written else RuleFields).model_validate(written)
        values = {name: getattr(fields, name) for name in written}
        return cls(Document(None, source), (), written, values)

    def place(self, *field: str | int) -> Place:
        return self.document.place((*self.location, *field))

    def fault(self, message: str, *field: str | int) -> Fault:
        return self.document.fault((*self.location, *field), message)


def layers_of(document: Document) -> tuple[Layer, list[Layer]]:
    """A validated document's defaults and routes.

    Faulty fields are left out, so that faults between the others show in the same run.
    """
    faulty = {
        location[:length] for location in document.invalid | document.unfilled for length in (2, 3)
    }

    def layer(model: type[RuleFields], location: Location, written: Any) -> Layer:
        written = written if isinstance(written, dict) else {}
        sound = {name: each for name, each in written.items() if (*location, name) not in faulty}
        if model is RouteFields and "path" not in sound:
            return Layer(document, location, written, {})
        fields = model.model_validate(sound, context=document.context)
        values = {name: getattr(fields, name) for name in sound}
        return Layer(document, location, written, values)

    def routes() -> Iterator[Layer]:
        written = document.data.get("routes")
        if isinstance(written, list):
            yield from (layer(RouteFields, ("routes", n), each) for n, each in enumerate(written))
        elif written is not None:
            yield layer(RouteFields, ("routes",), written)

    return layer(RuleFields, ("defaults",), document.data.get("defaults")), list(routes())


@dataclass(frozen=True)
class Stack:
    """The layers of one route, the strongest first."""

    layers: tuple[Layer, ...]
    is_fallback: bool = False

    @property
    def route(self) -> Layer:
        return self.layers[0]

    def origin(self, name: str) -> Layer | None:
        """The layer that sets a field; None for the built-in default."""
        return next((layer for layer in self.layers if name in layer.written), None)

    def is_sound(self, name: str) -> bool:
        layer = self.origin(name)
        return layer is None or name in layer.values

    @cached_property
    def rule(self) -> Rule:
        """The route's `path` must be sound. Another faulty field stands at a weaker value."""
        values = dict(_BUILT_IN)
        for layer in reversed(self.layers):
            values |= layer.values | {"errors": values["errors"] | layer.values.get("errors", {})}
        values["name"] = values.get("name") or values["path"].text
        place = str(self.route.place())
        return Rule.model_construct(**values, is_fallback=self.is_fallback, place=place)
