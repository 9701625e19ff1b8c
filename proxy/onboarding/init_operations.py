"""Finds the path, idempotency key and credentials of each operation in an OpenAPI description.

OpenAPI has no way to mark an idempotency key, so it is recognised by its name. In order, `init`
looks for a clearly named header or query parameter, a clearly named member of the body, such a
member one level down, and at last a header whose name merely suggests a key.

Endpoints that issue access tokens are recognised too, so that they can be left unguarded, and so is
a field that holds an order's reference, so that it can be remembered.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import ValidationError

from proxy.onboarding.openapi import Description, Node
from proxy.rules.paths import PathPattern
from proxy.rules.rule import RuleFields

_SOURCES = ("header", "query", "querystring", "path", "cookie", "body", "formdata")
# These patterns are heuristics. A name that matches this one is a key for certain.
_KEY_NAME = re.compile(
    r"idempoten(?:c[ey]|t)(?:.?(?:key|id|token))?\W*$|dedup\w{0,20}(?:key|id)$", re.I
)
# A name like this is a key if its description mentions idempotency.
_LIKE_A_KEY = re.compile(r"(?:key|token|nonce|(?:request|unique|operation|retry).?id)$", re.I)
_CREDENTIAL = re.compile(r"authorization|api.?(?:key|token)|(?:auth|access).?(?:key|token)", re.I)
# A header like this is taken for the key when there is nothing better.
_PER_REQUEST_HEADER = re.compile(
    r"(?:payment|request|operation|retry|unique).?key$|\w\w-request-id$", re.I
)
# Words that suggest a value which is the same in all of a caller's requests.
_CONSTANT_HEADER = re.compile(
    r"secret|public|private|app|client|merchant|tenant|account|subscription|partner|licen[sc]e|"
    r"user|session|shop|store|site|org|project|partition|sign|crypt|consumer|service|developer",
    re.I,
)
_CHANGES_IN_A_RETRY = re.compile(r"signature|timestamp|nonce|hmac|digest|[cx]srf|\bdate\b", re.I)
_READABLE_BODY = re.compile(r"json|x-www-form-urlencoded|\*/\*")
# The usual paths at which OAuth servers issue tokens. A plain /tokens often tokenizes cards.
_TOKEN_PATH = re.compile(
    r"/(?:o?auth2?|oidc|(?:openid-)?connect)(?:/v[\d.]+)?/(?:access.?|refresh.?)?tokens?(?:/refresh)?/?$",
    re.I,
)
# Names under which callers send their own reference for a payment, the likeliest first.
_ORDER_NAMES = [
    re.compile(each, re.I)
    for each in (
        r"(?:merchant.?)?order.?(?:id|number|no|code|ref|reference)",
        r"(?:(?:merchant|client|external).?)?reference(?:.?(?:id|number))?",
        r"(?:invoice|external).?(?:id|number)|order",
    )
]


class Parameter(NamedTuple):
    """A header, a query parameter or a member of a body. `str` gives its selector."""

    source: str
    name: str
    is_required: bool
    node: Node
    parent: str = ""  # For a nested member, the name of the one that holds it and a dot.

    def __str__(self) -> str:
        return f"{self.source}:{self.parent}{self.name}"

    @property
    def schema(self) -> Node:
        """A body's member is its own schema, and so is a parameter in OpenAPI 2."""
        return self.node["schema"] if self.node["schema"].written else self.node

    @property
    def types(self) -> set[str]:
        """Each type that it may have. A nullable value has two, as a list or as alternatives."""
        written = [part["type"] for part, _ in _parts(self.schema)]
        return {name.text.lower() for each in written for name in each.items or [each]}

    @property
    def max_length(self) -> int:
        written = self.schema["maxLength"].text or self.node["maxLength"].text
        digits = written.removesuffix(".0")
        return int(digits) if digits.isdecimal() and len(digits) < 6 else 0


@dataclass
class Operation:
    method: str
    pattern: PathPattern
    key: Parameter | None = None
    is_upload: bool = False
    has_only_key: bool = False  # Its body has no other member.
    issues_tokens: bool = False
    order: str = ""  # The selector of a value by which an operator would look the payment up.
    needs_token: bool = False  # Every way to call it includes a bearer token that may be a JWT.


class ApiSummary:
    """The operations that write, the selectors that identify a caller, and notes for the user.

    The constructor raises BadInput.
    """

    def __init__(self, description: Description) -> None:
        self._root = root = description.root
        self.notes: list[str] = []
        self.scope: dict[str, str] = {}  # By the selector, which for a header is in lower case.
        self.authorization_changes = False  # Whether that header may differ in a retry.
        self._schemes = (
            root["components"]["securitySchemes"].members or root["securityDefinitions"].members
        )
        self._is_jwt: dict[str, bool] = {}  # By the name of each security scheme in use.
        if example := description.remote_reference:
            self.notes.append(f"Remote $refs were not fetched, such as {example}")
        self._token_paths = dict.fromkeys(_token_paths(description, self._schemes.values()))
        self.operations = [self._operation(*each) for each in description.writes()]
        if self.operations:
            # A token endpoint is often missing from `paths`, and a wildcard route would guard it.
            for path in self._token_paths:
                self.operations.append(Operation("POST", path, issues_tokens=True))
        if not self.scope:  # Many descriptions declare schemes and never apply them.
            self._use_schemes(self._schemes)

    def _operation(
        self, method: str, pattern: PathPattern, operation: Node, declared: list[Node]
    ) -> Operation:
        # An operation's own parameter replaces its path's parameter of the same name.
        by_name = {(each.source, each.name.lower()): each for each in map(self._read, declared)}
        parameters = list(by_name.values())
        body = _Body(operation, parameters)
        has_grant = "token" in pattern.text.lower() and "grant_type" in body.names
        if has_grant or pattern in self._token_paths or _TOKEN_PATH.search(pattern.text):
            return Operation(method, pattern, issues_tokens=True)

        found = Operation(method, pattern, is_upload=body.is_upload)
        # A caller must meet one of these alternatives, by using every scheme that it names.
        alternatives = operation.members.get("security", self._root["security"]).items
        have_tokens = [self._use_schemes(each.members) for each in alternatives]
        found.needs_token = bool(have_tokens) and all(have_tokens)
        headers = [each for each in parameters if each.source == "header"]
        for each in headers:
            if _CREDENTIAL.search(each.name):
                self._add_to_scope(str(each))

        in_head = [each for each in parameters if each.source in ("header", "query")]
        found.key = self._first_key(_named_like_keys(in_head))
        if found.key is None:
            body.check_references()  # A broken one could be hiding the key.
            found.key = self._first_key(_named_like_keys(body.members))
            found.has_only_key = found.key is not None and len(body.names) == 1
        found.key = found.key or self._first_key(body.nested_keys()) or self._guess_key(headers)

        in_url = [each for each in parameters if each.source == "query"]
        string = Node(operation.description, {"type": "string"})
        in_url += [Parameter("path", name, True, string) for name, _ in pattern.names]
        found.order = next(filter(self._can_select, _orders(body.members + in_url)), "")
        return found

    def _read(self, parameter: Node) -> Parameter:
        name, source = parameter.checked()["name"].text, parameter["in"].text.lower()
        if source not in _SOURCES:
            self.notes.append(f"The parameter {name} is left out: OpenAPI has no `in: {source}`.")
        is_required = parameter["required"].text.lower() in ("true", "yes")
        return Parameter(source, name, is_required, parameter)

    def _first_key(self, candidates: Iterable[Parameter]) -> Parameter | None:
        for each in candidates:
            # Taking a credential or `idempotent: true` for the key would make all payments one.
            if str(each).lower() in self.scope or "boolean" in each.types:
                continue
            if each.source == "body" and "." in each.name:
                note = f"The key may be the member {each.name}, but a dot means nesting."
                self.notes.append(note)
            elif self._can_select(str(each)):
                return each
        return None

    def _guess_key(self, headers: list[Parameter]) -> Parameter | None:
        if key := self._first_key(filter(_might_be_key, headers)):
            self.notes.append(
                f"{key} is taken for the key by its name alone. Check that it is new for each "
                "payment, and the same in each retry."
            )
        return key

    def _use_schemes(self, names: dict[str, Node]) -> bool:
        """Add these security schemes' credentials to the scope, and say if any may be a JWT."""
        for name in names:
            if name not in self._is_jwt:
                self._is_jwt[name] = self._use_scheme(name)
        return any(self._is_jwt[name] for name in names)

    def _use_scheme(self, name: str) -> bool:
        scheme = self._schemes.get(name, Node(self._root.description, None)).checked()
        kind, source = scheme["type"].text.lower(), scheme["in"].text.lower()
        if kind in ("http", "basic", "oauth2", "openidconnect"):
            self._add_to_scope("header:Authorization")
            is_oauth = kind in ("oauth2", "openidconnect")
            is_jwt = is_oauth or "jwt" in scheme["bearerFormat"].text.lower()
            is_signed = scheme["scheme"].text.lower() not in ("", "basic", "bearer")
            self.authorization_changes |= is_jwt or is_signed
            return is_jwt
        if kind == "apikey" and source in ("header", "query", "cookie"):
            self._add_to_scope(f"{source}:{scheme['name'].text}")
        else:
            self.notes.append(
                f"The security scheme {name} ({kind or 'not defined'}) names nothing that the "
                "proxy can read. Add to `scope` the header in which your gateway names the caller."
            )
        return False

    def _add_to_scope(self, selector: str) -> None:
        if _CHANGES_IN_A_RETRY.search(selector):
            self.notes.append(f"{selector} is left out of `scope`: it seems to change in a retry.")
        elif self._can_select(selector):
            is_header = selector.startswith("header:")
            self.scope.setdefault(selector.lower() if is_header else selector, selector)

    def _can_select(self, selector: str) -> bool:
        with suppress(ValidationError):
            if selector.isprintable() and RuleFields.model_validate({"scope": selector}):
                return True
        self.notes.append(f"{selector} is left out: no selector can have that name.")
        return False


class _Body:
    """The members of an operation's JSON or form body. OpenAPI 2 has them among the parameters."""

    def __init__(self, operation: Node, parameters: list[Parameter]) -> None:
        self._node = operation["requestBody"]
        content = self._node["content"].members
        self._schemas = [content[kind]["schema"] for kind in filter(_READABLE_BODY.search, content)]
        self._schemas += [each.node["schema"] for each in parameters if each.source == "body"]
        self.members = [member for schema in self._schemas for member in _members(schema)]
        form = [each for each in parameters if each.source == "formdata"]
        self.members += [each._replace(source="body") for each in form]
        self.names = {each.name for each in self.members}
        has_file = any(each.node["type"].text == "file" for each in form)
        self.is_upload = has_file or bool(content and not self._schemas)

    def check_references(self) -> None:
        self._node.checked()
        for schema in self._schemas:
            for part, _ in _parts(schema):
                part.checked()

    def nested_keys(self) -> Iterator[Parameter]:
        for outer in self.members:
            for inner in _members(outer.node):
                if _KEY_NAME.search(inner.name) and "." not in outer.name:
                    is_required = outer.is_required and inner.is_required
                    yield inner._replace(parent=f"{outer.name}.", is_required=is_required)


def _parts(schema: Node) -> Iterator[tuple[Node, bool]]:
    """A schema and those under its allOf, oneOf and anyOf, with whether each always applies."""
    waiting, seen = [(schema, True)], set()
    while waiting:
        part, always_applies = waiting.pop()
        if id(part.written) not in seen:
            seen.add(id(part.written))
            yield part, always_applies
            waiting += [(each, False) for each in part["oneOf"].items + part["anyOf"].items]
            waiting += [(each, always_applies) for each in part["allOf"].items]


def _members(schema: Node) -> list[Parameter]:
    """An object's members. One that only some alternatives require does not count as required."""
    members, required = dict[str, Node](), set[str]()
    for part, always_applies in _parts(schema):
        members |= part["properties"].members
        if always_applies:
            required.update(each.text for each in part["required"].items)
    return [Parameter("body", name, name in required, each) for name, each in members.items()]


def _named_like_keys(parameters: list[Parameter]) -> Iterator[Parameter]:
    yield from (each for each in parameters if _KEY_NAME.search(each.name))
    for each in parameters:
        if _LIKE_A_KEY.search(each.name) and "idempoten" in each.node["description"].text.lower():
            yield each


def _might_be_key(header: Parameter) -> bool:
    """Guess cautiously: taking a constant header for the key would make all payments one."""
    if _PER_REQUEST_HEADER.search(header.name):
        return True
    is_like = re.search(r"key$|request.?id$", header.name, re.I)
    return header.is_required and bool(is_like) and not _CONSTANT_HEADER.search(header.name)


def _orders(parameters: list[Parameter]) -> Iterator[str]:
    """The selectors of the values that may be an order's reference, the likeliest first."""
    for name in _ORDER_NAMES:
        for each in sorted((each for each in parameters if name.fullmatch(each.name)), key=str):
            # A bare `order` in a query is usually the order in which to sort.
            if "." in each.name or str(each).lower() == "query:order":
                continue
            types = each.types
            if types & {"string", "integer", "number"} and not types & {"object", "array"}:
                yield str(each)


def _token_paths(description: Description, schemes: Iterable[Node]) -> Iterator[PathPattern]:
    """The token and refresh URLs of the OAuth schemes, unless they are on another host."""
    own_hosts = {_host_and_path(each["url"].text)[0] for each in description.servers}
    for scheme in schemes:
        for flow in (scheme, *scheme["flows"].members.values()):  # OpenAPI 2 has no `flows`.
            for url in filter(None, (flow["tokenUrl"].text, flow["refreshUrl"].text)):
                host, path = _host_and_path(url)
                if not host or host in own_hosts:
                    bases = [""] if path.startswith("/") else description.base_paths
                    yield from description.patterns(bases, path)


def _host_and_path(url: str) -> tuple[str, str]:
    """A relative URL has no host. `urlsplit` would refuse some URLs that descriptions contain."""
    found = re.fullmatch(r"[^/]*//([^/]*)(.*)", url)
    return (found[1].lower(), found[2]) if found else ("", url)
