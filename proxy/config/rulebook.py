"""Which routes a file has: its own, its preset's, and those that nobody wrote."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from proxy.config.document import Document
from proxy.config.faults import Fault
from proxy.config.files import PRESET_FILES, PresetFile, validate
from proxy.config.layers import Layer, Stack, layers_of
from proxy.core.keying import Keying
from proxy.core.rules import Rule
from proxy.core.selectors import Selector

FALLBACK_NAME = "unmatched"

_KEYED_WRITES = {"methods": ["POST", "PATCH"], "required": False}
_ON_EVERY_REQUEST = Selector("header", "x-request-id")  # gateways add it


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
        self.rules: tuple[Rule, ...] = tuple(
            stack.rule(_also_look_up(stack)) for stack in self.stacks
        )

    def _stacks(self) -> Iterator[Stack]:
        stacks = [self._stack(route) for route in self._routes if "path" in route.values]
        if not self._routes and ("preset",) not in self._document.invalid:
            stacks = [self._for_no_routes()]
        yield from stacks
        if self.guards_unmatched and not _leave_nothing(stacks):
            modes = {stack.fields.mode for stack in stacks}
            fallback = self._fallback(in_shadow=modes - {"off"} == {"shadow"})
            if fallback and fallback.fields.mode != "off":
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
        keys = _in_headers(self._stack(Layer.implied("", route)).keying.key)
        if not keys:
            return None
        layer = Layer.implied("unmatched: guard", route | {"key": [str(each) for each in keys]})
        return replace(self._stack(layer), is_fallback=True)


def _also_look_up(stack: Stack) -> Keying | None:
    if (fields := stack.fields.also_look_up) is None:
        return None
    changes = {name: getattr(fields, name) for name in fields.model_fields_set}
    keying = replace(stack.keying, **changes)
    if stack.is_fallback:
        keying = replace(keying, key=_in_headers(keying.key), format="any")
    path = stack.fields.path
    is_another = keying.key and keying.stored(path) != stack.keying.stored(path)
    return keying if is_another else None


def _word(document: Document, name: str) -> str:
    """A top-level choice, which must be known even if other fields are at fault."""
    return str(document.data.get(name, "")).strip().casefold()


def _in_headers(selectors: Iterable[Selector]) -> tuple[Selector, ...]:
    return tuple(
        each for each in selectors if each.source == "header" and each != _ON_EVERY_REQUEST
    )


def _leave_nothing(stacks: list[Stack]) -> bool:
    """Whether every POST and PATCH matches a route."""
    for_any_path = [each.fields for each in stacks if each.fields.path.shape == "/**"]
    return {"POST", "PATCH"} <= {method for each in for_any_path for method in each.methods}
