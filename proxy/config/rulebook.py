"""Which routes a file has: its own, its preset's, and those that nobody wrote."""

from collections.abc import Iterator
from dataclasses import replace

from proxy.config.document import Document
from proxy.config.faults import Fault
from proxy.config.files import PRESET_FILES, PresetFile, validate
from proxy.config.layers import Layer, Stack, layers_of
from proxy.rules.rule import Rule, fallback_keys

FALLBACK_NAME = "unmatched"

_KEYED_WRITES = {"methods": ["POST", "PATCH"], "required": False}


class Rulebook:
    def __init__(self, document: Document) -> None:
        self._document = document
        self.defaults, self._routes = layers_of(document)
        self._all_defaults = [self.defaults]
        self.preset_faults: list[Fault] = []
        if path := PRESET_FILES.get(_word(document, "preset")):
            preset = Document(path)
            validate(PresetFile, preset)
            preset_defaults, preset_routes = layers_of(preset)
            self._all_defaults.append(preset_defaults)
            self._routes += preset_routes
            self.preset_faults = preset.faults
        self.guards_unmatched = _word(document, "unmatched") in ("", "guard")
        self.stacks = list(self._stacks())
        self.rules: tuple[Rule, ...] = tuple(stack.rule for stack in self.stacks)

    def _stacks(self) -> Iterator[Stack]:
        stacks = [self._stack(route) for route in self._routes if "path" in route.values]
        if not self._routes and ("preset",) not in self._document.invalid:
            stacks = [self._for_no_routes()]
        yield from stacks
        if self.guards_unmatched and not _leave_nothing(stacks):
            modes = {stack.rule.mode for stack in stacks}
            fallback = self._fallback(in_shadow=modes - {"off"} == {"shadow"})
            if fallback and fallback.rule.mode != "off":
                yield fallback

    def _stack(self, route: Layer) -> Stack:
        return Stack((route, *self._all_defaults))

    def _for_no_routes(self) -> Stack:
        source = "the rule for no routes"
        stack = self._stack(Layer.implied(source, {"path": "/**"}))
        return replace(stack, layers=(*stack.layers, Layer.implied(source, _KEYED_WRITES)))

    def _fallback(self, *, in_shadow: bool) -> Stack | None:
        """None if `defaults` name no header that it may read."""
        fields = {"name": FALLBACK_NAME, "path": "/**", "format": "any", "probe": None}
        route = fields | _KEYED_WRITES | ({"mode": "shadow"} if in_shadow else {})
        keys = fallback_keys(self._stack(Layer.implied("", route)).rule.key)
        if not keys:
            return None
        layer = Layer.implied("unmatched: guard", route | {"key": [str(each) for each in keys]})
        return replace(self._stack(layer), is_fallback=True)


def _word(document: Document, name: str) -> str:
    """A top-level choice, which must be known even if other fields are at fault."""
    return str(document.data.get(name, "")).strip().casefold()


def _leave_nothing(stacks: list[Stack]) -> bool:
    """Whether every POST and PATCH matches a route."""
    for_any_path = [each.rule for each in stacks if each.rule.path.shape == "/**"]
    return {"POST", "PATCH"} <= {method for each in for_any_path for method in each.methods}
