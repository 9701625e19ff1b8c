"""How a file's routes become rules.

A rule takes each field from the first of these layers that sets it: its route, the file's
`defaults`, the preset's `defaults`, and the built-in default. The layers are kept beside the rule,
so that an error, or the `check` command, can point to the line that a value came from.

`RuleSet` lists the rules in the order that they are matched: the file's routes, the preset's, and
last the rule for requests that match no route.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

from proxy.config.document import Document
from proxy.config.errors import Diagnostic, Location, Place
from proxy.config.files import PRESET_FILES, validate
from proxy.rules.rule import RouteFields, Rule, RuleFields, fallback_keys
from proxy.rules.selectors import ANY_KEY_HEADER

FALLBACK_NAME = "unmatched"

_ANY_PATH = {"path": "/**"}
_WRITES = ["POST", "PATCH", "PUT", "DELETE"]
_WRITES_WITH_A_KEY = {"methods": _WRITES, "required": False}


@dataclass(frozen=True, eq=False)
class RuleLayer:
    """The rule fields that stand together in one route, or under one `defaults`."""

    document: Document
    location: Location
    written: dict[str, Any]
    values: dict[str, Any]  # The fields of `written` that are valid, parsed.

    @classmethod
    def read(cls, document: Document, location: Location, written: Any) -> Self:
        """Invalid fields are left out, so that the others' conflicts are found in the same run."""
        model = RuleFields if location == ("defaults",) else RouteFields
        fields = validate(model, written, document, location)
        written = written if isinstance(written, dict) else {}
        valid = {
            name: written[name] for name in written if (*location, name) not in document.invalid
        }
        fields = fields or RouteFields.model_validate(_ANY_PATH | valid, context=document.context)
        return cls(document, location, written, {name: getattr(fields, name) for name in valid})

    @classmethod
    def implied(cls, source: str, written: dict[str, Any]) -> Self:
        """A layer that stands in no file. `check` shows `source` as its origin."""
        written = _ANY_PATH | written
        fields = RouteFields.model_validate(written)
        values = {name: getattr(fields, name) for name in written}
        return cls(Document(None, source), (), written, values)

    def place(self, *field: str | int) -> Place:
        return self.document.place((*self.location, *field))

    def diagnostic(self, message: str, *field: str | int) -> Diagnostic:
        return self.document.diagnostic((*self.location, *field), message)


def _layers_of(document: Document) -> tuple[RuleLayer, list[RuleLayer]]:
    """A document's defaults and routes. A single route may be written without a list."""
    defaults = RuleLayer(document, ("defaults",), {}, {})
    if "defaults" in document.data:
        defaults = RuleLayer.read(document, ("defaults",), document.data["defaults"])
    routes = document.data.get("routes")
    if isinstance(routes, list):
        layers = [RuleLayer.read(document, ("routes", n), each) for n, each in enumerate(routes)]
        return defaults, layers
    return defaults, [] if routes is None else [RuleLayer.read(document, ("routes",), routes)]


@cache
def _built_in_defaults() -> dict[str, Any]:
    return dict(RouteFields.model_validate(_ANY_PATH))


@dataclass(frozen=True)
class LayeredRule:
    """The layers of one route, the strongest first."""

    layers: tuple[RuleLayer, ...]
    is_fallback: bool = False
    is_catch_all: bool = False  # It is `unmatched`, or the rule of a file with no routes.
    is_exemption: bool = False  # It repeats a route that is off, to keep `unmatched` off its path.

    @property
    def route(self) -> RuleLayer:
        return self.layers[0]

    def origin(self, name: str) -> RuleLayer | None:
        """The layer that sets a field; None for the built-in default."""
        return next((layer for layer in self.layers if name in layer.written), None)

    def is_valid(self, name: str) -> bool:
        layer = self.origin(name)
        return layer is None or name in layer.values

    def diagnostic(self, message: str, name: str) -> Diagnostic:
        """Points to the line that sets the field, or else to the route."""
        return (self.origin(name) or self.route).diagnostic(message, name)

    @cached_property
    def rule(self) -> Rule:
        """The route's `path` must be valid. Another invalid field takes the next layer's value."""
        values = dict(_built_in_defaults())
        for layer in reversed(self.layers):
            # `errors` is merged code by code. Every other field is replaced whole.
            values |= layer.values | {"errors": values["errors"] | layer.values.get("errors", {})}
        # A preset's `free` outcomes are exceptions to its own `doubt_statuses`. They must not
        # overrule a file that says for itself which statuses are doubt.
        source = self.origin("outcomes")
        if (
            source
            and "doubt_statuses" in source.written
            and self.origin("doubt_statuses") is not source
            and source.document.path in PRESET_FILES.values()
        ):
            values["outcomes"] = tuple(each for each in values["outcomes"] if each.then != "free")
        values["name"] = values["name"] or values["path"].text
        # Nobody has said what such a request's key is called. But where requests are not compared,
        # as with webhooks, a key that was meant for something else could get a stranger's response.
        if self.is_catch_all and fallback_keys(values["key"]) and values["compare"] != "none":
            values["key"] = tuple(dict.fromkeys((*values["key"], ANY_KEY_HEADER)))
        place = str(self.route.place())
        return Rule.model_construct(**values, is_fallback=self.is_fallback, place=place)


class RuleSet:
    """All the rules of a document, even if some of its fields are invalid."""

    def __init__(self, document: Document) -> None:
        self.defaults, routes = _layers_of(document)
        self._all_defaults = [self.defaults]
        if path := PRESET_FILES.get(_choice(document, "preset")):
            preset = Document(path)
            preset_defaults, preset_routes = _layers_of(preset)
            self._all_defaults.append(preset_defaults)
            routes += preset_routes
            document.errors += preset.errors

        self.layered_rules = [self._layered(each) for each in routes if "path" in each.values]
        if not routes and ("preset",) not in document.invalid:
            self._add_rule_for_no_routes()
        self.guards_unmatched = _choice(document, "unmatched") in ("", "guard")
        if self.guards_unmatched:
            self._add_unmatched()

    def _layered(self, *own_layers: RuleLayer, **flags: bool) -> LayeredRule:
        return LayeredRule((*own_layers, *self._all_defaults), **flags)

    def _add_rule_for_no_routes(self) -> None:
        source = "the rule for no routes"
        inherited, fields = self._layered(RuleLayer.implied(source, {})), _WRITES_WITH_A_KEY
        # A PUT or DELETE with no key must still pass, so those are left to `unmatched`.
        if inherited.origin("required") and inherited.rule.required:
            fields = fields | {"methods": ["POST", "PATCH"]}
        layers = (*inherited.layers, RuleLayer.implied(source, fields))
        self.layered_rules.append(LayeredRule(layers, is_catch_all=True))

    def _exemptions(self) -> Iterator[LayeredRule]:
        """Each route that is off and lists no methods, again for the other methods that write.

        They come after all the routes, so that they take requests only from `unmatched`.
        """
        for stack in self.layered_rules:
            others = [each for each in _WRITES if each not in stack.rule.methods]
            if stack.rule.mode == "off" and "methods" not in stack.route.written and others:
                methods = RuleLayer.implied("mode: off", {"methods": others})
                yield self._layered(stack.route, methods, is_exemption=True)

    def _add_unmatched(self) -> None:
        """Adds nothing if the routes match every write, or if this rule could guard nothing."""
        exemptions = list(self._exemptions())
        rules = [each.rule for each in (*self.layered_rules, *exemptions)]
        covered = {method for each in rules if each.path.shape == "/**" for method in each.methods}
        fields = {"name": FALLBACK_NAME, "format": "any", "probe": None} | _WRITES_WITH_A_KEY
        if {each.mode for each in rules} - {"off"} == {"shadow"}:  # A trial enforces nothing.
            fields |= {"mode": "shadow"}
        inherited = self._layered(RuleLayer.implied("", fields)).rule
        keys = [str(each) for each in fallback_keys(inherited.key)]
        if keys and inherited.mode != "off" and not covered.issuperset(_WRITES):
            layer = RuleLayer.implied("unmatched: guard", fields | {"key": keys})
            unmatched = self._layered(layer, is_fallback=True, is_catch_all=True)
            self.layered_rules += [*exemptions, unmatched]


def _choice(document: Document, name: str) -> str:
    """Reads a top-level field as written, since there is no model if any field is invalid."""
    return str(document.data.get(name, "")).strip().casefold()
