"""How a file's routes become rules.

A rule takes each field from the first of these layers that sets it: its route, the file's
`defaults`, the preset's `defaults`, and the built-in default. The layers are kept beside the rule,
so that an error, or the `check` command, can point to the line that a value came from.

`RuleSet` lists the rules in the order that they are matched: the file's routes, the preset's, and
last the rule for requests that match no route.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

from proxy.config.document import Document
from proxy.config.errors import Diagnostic, Location, Place
from proxy.config.files import PRESET_FILES, PresetFile, validate
from proxy.rules.rule import RouteFields, Rule, RuleFields, fallback_keys

FALLBACK_NAME = "unmatched"

_WRITES_WITH_A_KEY = {"methods": ["POST", "PATCH"], "required": False}


@dataclass(frozen=True)
class RuleLayer:
    """The rule fields that stand together in one route, or under one `defaults`."""

    document: Document
    location: Location
    written: dict[str, Any]
    values: dict[str, Any]  # The fields of `written` that are valid, parsed.

    @classmethod
    def implied(cls, source: str, written: dict[str, Any]) -> Self:
        """A layer that stands in no file. `check` shows `source` as its origin."""
        fields = RouteFields.model_validate({"path": "/"} | written)
        values = {name: getattr(fields, name) for name in written}
        return cls(Document(None, source), (), written, values)

    def place(self, *field: str | int) -> Place:
        return self.document.place((*self.location, *field))

    def diagnostic(self, message: str, *field: str | int) -> Diagnostic:
        return self.document.diagnostic((*self.location, *field), message)


def _layers_of(document: Document) -> tuple[RuleLayer, list[RuleLayer]]:
    """A validated document's defaults and routes.

    Invalid fields are left out, so that conflicts between the others are reported in the same run.
    """
    # A rule field's location is ("defaults", name) or ("routes", index, name).
    invalid = {
        location[:length] for location in document.invalid | document.unfilled for length in (2, 3)
    }

    def layer(model: type[RuleFields], location: Location, written: Any) -> RuleLayer:
        written = written if isinstance(written, dict) else {}
        valid = {name: each for name, each in written.items() if (*location, name) not in invalid}
        if not valid or (model is RouteFields and "path" not in valid):
            return RuleLayer(document, location, written, {})
        fields = model.model_validate(valid, context=document.context)
        return RuleLayer(
            document, location, written, {name: getattr(fields, name) for name in valid}
        )

    written = document.data.get("routes")
    if isinstance(written, list):
        routes = [layer(RouteFields, ("routes", n), each) for n, each in enumerate(written)]
    else:
        routes = [] if written is None else [layer(RouteFields, ("routes",), written)]
    return layer(RuleFields, ("defaults",), document.data.get("defaults")), routes


@cache
def _built_in_defaults() -> dict[str, Any]:
    fields = RouteFields.model_validate({"path": "/"})
    return {name: getattr(fields, name) for name in RuleFields.model_fields}


@dataclass(frozen=True)
class LayeredRule:
    """The layers of one route, the strongest first."""

    layers: tuple[RuleLayer, ...]
    is_fallback: bool = False

    @property
    def route(self) -> RuleLayer:
        return self.layers[0]

    def origin(self, name: str) -> RuleLayer | None:
        """The layer that sets a field; None for the built-in default."""
        return next((layer for layer in self.layers if name in layer.written), None)

    def is_valid(self, name: str) -> bool:
        layer = self.origin(name)
        return layer is None or name in layer.values

    @cached_property
    def rule(self) -> Rule:
        """The route's `path` must be valid. Another invalid field takes the next layer's value."""
        values = dict(_built_in_defaults())
        for layer in reversed(self.layers):
            # `errors` is merged code by code. Every other field is replaced whole.
            values |= layer.values | {"errors": values["errors"] | layer.values.get("errors", {})}
        values["name"] = values.get("name") or values["path"].text
        place = str(self.route.place())
        return Rule.model_construct(**values, is_fallback=self.is_fallback, place=place)


class RuleSet:
    """All the rules of a document, even if some of its fields are invalid."""

    def __init__(self, document: Document) -> None:
        self.defaults, routes = _layers_of(document)
        self._all_defaults = [self.defaults]
        self.preset_errors: list[Diagnostic] = []
        if path := PRESET_FILES.get(_choice(document, "preset")):
            preset = Document(path)
            validate(PresetFile, preset)
            preset_defaults, preset_routes = _layers_of(preset)
            self._all_defaults.append(preset_defaults)
            routes += preset_routes
            self.preset_errors = preset.errors

        if routes or ("preset",) in document.invalid:
            self.layered_rules = [
                self._with_defaults(each) for each in routes if "path" in each.values
            ]
        else:
            self.layered_rules = [self._for_no_routes()]
        self.guards_unmatched = _choice(document, "unmatched") in ("", "guard")
        if self.guards_unmatched and (fallback := self._for_unmatched()):
            self.layered_rules.append(fallback)
        self.rules = tuple(stack.rule for stack in self.layered_rules)

    def _with_defaults(self, route: RuleLayer, *, is_fallback: bool = False) -> LayeredRule:
        return LayeredRule((route, *self._all_defaults), is_fallback)

    def _for_no_routes(self) -> LayeredRule:
        source = "the rule for no routes"
        route = RuleLayer.implied(source, {"path": "/**"})
        return LayeredRule(
            (route, *self._all_defaults, RuleLayer.implied(source, _WRITES_WITH_A_KEY))
        )

    def _for_unmatched(self) -> LayeredRule | None:
        """None if the routes match every POST and PATCH, or if this rule could guard nothing."""
        rules = [each.rule for each in self.layered_rules]
        covered = {method for each in rules if each.path.shape == "/**" for method in each.methods}
        if {"POST", "PATCH"} <= covered:
            return None
        route = {"name": FALLBACK_NAME, "path": "/**", "format": "any", "probe": None}
        fields = route | _WRITES_WITH_A_KEY
        if {each.mode for each in rules} - {"off"} == {"shadow"}:  # A trial enforces nothing.
            fields |= {"mode": "shadow"}
        inherited = self._with_defaults(RuleLayer.implied("", fields)).rule
        keys = [str(each) for each in fallback_keys(inherited.key)]
        if not keys or inherited.mode == "off":
            return None
        layer = RuleLayer.implied("unmatched: guard", fields | {"key": keys})
        return self._with_defaults(layer, is_fallback=True)


def _choice(document: Document, name: str) -> str:
    """Reads a top-level field as written, since there is no model if any field is invalid."""
    return str(document.data.get(name, "")).strip().casefold()
