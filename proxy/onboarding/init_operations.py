"""Finds the path, idempotency key and credentials of each operation in an OpenAPI description.

OpenAPI has no way to mark an idempotency key, so it is recognised by its name. In order, `init`
looks for a clearly named header or query parameter, a clearly named member of the body, such a
member one level down, and at last a header whose name merely suggests a key.

Endpoints that issue access tokens are recognised too, so that they can be left unguarded, and so is
a field that holds an order's reference, so that it can be remembered.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError

from proxy.onboarding.openapi import (
    Description,
    Fields,
    base_paths,
    fields,
    host_of,
    items,
    path_of,
    pattern_of,
    text,
)
from proxy.rules.paths import PathPattern
from proxy.rules.rule import RuleFields

WRITES = ("POST", "PUT", "PATCH", "DELETE")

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
    spec: Fields  # its description and schema

    def __str__(self) -> str:
        return f"{self.source}:{self.name}"


class WriteOperation(NamedTuple):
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
        self._description, root = description, description.root
        self.notes: dict[str, None] = {}  # Used as an ordered set.
        self.scope: dict[str, str] = {}  # by the selector in lower case
        self._schemes = fields(fields(root.get("components")).get("securitySchemes"))
        self._schemes = self._schemes or fields(root.get("securityDefinitions"))
        self._used: dict[str, bool] = {}  # By each scheme's name, whether it may use a JWT.
        self.authorization_changes = False  # Whether that header may differ in a retry.
        if description.remote:
            self._note(f"Remote $refs were not fetched, such as {description.remote}")
        base_path = "/" + text(root.get("basePath")).lstrip("/")  # OpenAPI 2
        self._servers = items(root.get("servers")) or [
            {"url": f"//{text(root.get('host'))}{base_path}"}
        ]
        self._token_paths = {each.text: each for each in self._declared_token_paths()}
        self.operations = list(self._operations())
        if self.operations:
            # A token endpoint is often missing from `paths`, and a wildcard route would guard it.
            self.operations += [
                WriteOperation("POST", each, issues_tokens=True)
                for each in self._token_paths.values()
            ]
        if not self.scope:  # many descriptions declare schemes and never apply them
            for name in self._schemes:
                self._use_scheme(name)

    def _operations(self) -> Iterator[WriteOperation]:
        follow, root = self._description.follow, self._description.root
        bases: dict[int, list[str]] = {}
        for template, value in fields(root.get("paths")).items():
            path = {} if text(template).startswith("x-") else follow(value)
            for method in WRITES:
                if not isinstance(operation := path.get(method.lower()), dict):
                    continue
                servers = (
                    items(operation.get("servers")) or items(path.get("servers")) or self._servers
                )
                if id(servers) not in bases:
                    bases[id(servers)] = base_paths(servers)
                for base in bases[id(servers)]:
                    self._description.spend(20)
                    pattern = pattern_of(base, text(template))
                    yield self._read_operation(method, pattern, path, operation)

    def _declared_token_paths(self) -> Iterator[PathPattern]:
        """The token and refresh URLs of the OAuth schemes, unless they are on another host."""
        urls = [text(fields(server).get("url")) for server in self._servers]
        hosts, bases = set(map(host_of, urls)), base_paths(self._servers)
        for each in self._schemes.values():
            scheme = self._description.follow(each, is_needed=False)
            for flow in (
                scheme,
                *fields(scheme.get("flows")).values(),
            ):  # OpenAPI 2 has no `flows`.
                for name in ("tokenUrl", "refreshUrl"):
                    url = text(fields(flow).get(name))
                    if url and host_of(url) in {"", *hosts}:
                        self._description.spend(20 * len(bases))
                        path = path_of(url)
                        yield from (
                            pattern_of("" if path.startswith("/") else base, path) for base in bases
                        )

    def _read_operation(
        self, method: str, pattern: PathPattern, path: Fields, operation: Fields
    ) -> WriteOperation:
        follow, root = self._description.follow, self._description.root
        declared = items(path.get("parameters")) + items(operation.get("parameters"))
        parameters = (self._parameter(follow(each)) for each in declared)
        inputs = list({(each.source, each.name.lower()): each for each in parameters}.values())
        in_head = [each for each in inputs if each.source in ("header", "query")]
        members, is_upload = self._body(operation, inputs, is_needed=False)
        if self._issues_tokens(pattern, members):
            return WriteOperation(method, pattern, issues_tokens=True)

        # A caller must meet one of these alternatives, by using every scheme that it names.
        alternatives = list(map(fields, items(operation.get("security", root.get("security")))))
        for names in alternatives:
            self._description.spend(1 + len(names))
            for name in names:
                self._use_scheme(name)
        needs_token = bool(alternatives) and all(
            any(map(self._used.get, names)) for names in alternatives
        )
        for each in inputs:
            if each.source == "header" and _CREDENTIAL.search(each.name):
                self._add_to_scope(str(each))

        key, has_only_key = self._key_among(in_head, may_guess=False), False
        if key is None:
            # Now a broken reference in the body is an error, since it could be hiding the key.
            members, _ = self._body(operation, inputs, is_needed=True)
            key = self._key_among(members, may_guess=False)
            has_only_key = key is not None and len({each.name for each in members}) == 1
            key = key or self._nested_key(members) or self._key_among(in_head, may_guess=True)
        in_url = [each for each in inputs if each.source == "query"]
        in_url += [Parameter("path", name, True, {}) for name, _ in pattern.names]
        order = self._order_among(members + in_url)
        return WriteOperation(
            method, pattern, key, is_upload, has_only_key, order=order, needs_token=needs_token
        )

    def _body(
        self, operation: Fields, inputs: list[Parameter], *, is_needed: bool
    ) -> tuple[list[Parameter], bool]:
        """The members of a JSON or form body, and whether the body is an upload instead."""
        body = self._description.follow(operation.get("requestBody"), is_needed=is_needed)
        content = fields(body.get("content"))
        readable = [fields(each) for kind, each in content.items() if _READABLE_BODY.search(kind)]
        readable += [each.spec for each in inputs if each.source == "body"]
        members = [
            member
            for each in readable
            for member in self._members(each.get("schema"), is_needed=is_needed)
        ]
        members += [each._replace(source="body") for each in inputs if each.source == "formdata"]
        has_file = any(each.spec.get("type") == "file" for each in inputs)
        return members, has_file or bool(content and not readable)

    def _issues_tokens(self, pattern: PathPattern, members: list[Parameter]) -> bool:
        if pattern.text in self._token_paths or _TOKEN_PATH.search(pattern.text):
            return True
        return "token" in pattern.text.lower() and any(
            each.name == "grant_type" for each in members
        )

    def _parameter(self, spec: Fields) -> Parameter:
        name, source = text(spec.get("name")), text(spec.get("in")).lower()
        if source not in _SOURCES:
            self._note(f"The parameter {name} is left out: OpenAPI has no `in: {source}`.")
        return Parameter(source, name, _is_true(spec.get("required")), spec)

    def _parts(self, schema: Any, *, is_needed: bool) -> Iterator[tuple[Fields, bool]]:
        """A schema and those under its allOf, oneOf and anyOf, with whether each always applies."""
        waiting, seen = [(schema, True)], set()
        while waiting:
            written, always_applies = waiting.pop()
            if id(written) in seen:
                continue
            seen.add(id(written))
            part = self._description.follow(written, is_needed=is_needed)
            yield part, always_applies
            for word in ("oneOf", "anyOf", "allOf"):
                waiting += [
                    (each, always_applies and word == "allOf") for each in items(part.get(word))
                ]

    def _members(self, schema: Any, *, is_needed: bool) -> list[Parameter]:
        """A body's members. One that only some alternatives require does not count as required."""
        members: Fields = {}
        required: set[str] = set()
        for part, always_applies in self._parts(schema, is_needed=is_needed):
            self._description.spend(len(fields(part.get("properties"))))
            members |= fields(part.get("properties"))
            required.update(map(text, items(part.get("required"))) if always_applies else ())
        return [
            Parameter("body", name, name in required, fields(each))
            for name, each in members.items()
        ]

    def _types(self, parameter: Parameter) -> set[str]:
        """Each type that it may have. A nullable value has two, as a list or as alternatives."""
        parts = self._parts(parameter.spec.get("schema", parameter.spec), is_needed=False)
        written = (part.get("type") for part, _ in parts)
        return {text(name).lower() for each in written for name in items(each) or [each]}

    def _is_flag(self, parameter: Parameter) -> bool:
        """Taking `idempotent: true` for the key would make all of a caller's payments one."""
        return "boolean" in self._types(parameter)

    def _nested_key(self, members: list[Parameter]) -> Parameter | None:
        for outer in members:
            for inner in self._members(outer.spec, is_needed=False):
                is_key = _KEY_NAME.search(inner.name) and not self._is_flag(inner)
                if is_key and "." not in outer.name + inner.name:
                    name = f"{outer.name}.{inner.name}"
                    key = Parameter(
                        "body", name, outer.is_required and inner.is_required, inner.spec
                    )
                    return key if self._can_select(str(key)) else None
        return None

    def _key_among(self, inputs: list[Parameter], *, may_guess: bool) -> Parameter | None:
        inputs = [each for each in inputs if str(each).lower() not in self.scope]
        found = [each for each in inputs if _KEY_NAME.search(each.name)]
        found += [
            each
            for each in inputs
            if _LIKE_A_KEY.search(each.name)
            and "idempoten" in text(each.spec.get("description")).lower()
        ]
        if may_guess:
            found = [each for each in inputs if each.source == "header" and _might_be_key(each)]
        for each in found:
            if self._is_flag(each):
                continue
            if each.source == "body" and "." in each.name:
                self._note(f"The key may be the member {each.name}, but a dot means nesting.")
            elif self._can_select(str(each)):
                if may_guess:
                    self._note(
                        f"{each} is taken for the key by its name alone. Check that it is new for "
                        "each payment, and the same in each retry."
                    )
                return each
        return None

    def _order_among(self, inputs: list[Parameter]) -> str:
        for name in _ORDER_NAMES:
            for each in sorted((each for each in inputs if name.fullmatch(each.name)), key=str):
                types = self._types(each)
                is_scalar = types & {"string", "integer", "number"} and not types & {
                    "object",
                    "array",
                }
                # A bare `order` in a query is usually the order in which to sort.
                is_usable = "." not in each.name and str(each).lower() != "query:order"
                if (
                    (is_scalar or each.source == "path")
                    and is_usable
                    and self._can_select(str(each))
                ):
                    return str(each)
        return ""

    def _use_scheme(self, name: str) -> None:
        """Add to the scope whatever carries this security scheme's credential."""
        if name in self._used:
            return
        self._used[name] = False
        scheme = self._description.follow(self._schemes.get(name))
        kind, source = text(scheme.get("type")).lower(), text(scheme.get("in")).lower()
        http_scheme = text(scheme.get("scheme")).lower()
        if kind == "apikey" and source in ("header", "query", "cookie"):
            self._add_to_scope(f"{source}:{text(scheme.get('name'))}")
        elif kind in ("http", "basic", "oauth2", "openidconnect"):
            self._add_to_scope("header:Authorization")
            is_jwt = "jwt" in text(scheme.get("bearerFormat")).lower()
            self._used[name] = is_jwt or kind in ("oauth2", "openidconnect")
            self.authorization_changes |= self._used[name] or http_scheme not in (
                "",
                "basic",
                "bearer",
            )
        else:
            self._note(
                f"The security scheme {name} ({kind or 'not defined'}) names nothing that the "
                "proxy can read. Add to `scope` the header in which your gateway names the caller."
            )

    def _add_to_scope(self, selector: str) -> None:
        if _CHANGES_IN_A_RETRY.search(selector):
            self._note(f"{selector} is left out of `scope`: it seems to change in a retry.")
        elif self._can_select(selector):
            is_header = selector.startswith("header:")
            self.scope.setdefault(selector.lower() if is_header else selector, selector)

    def _note(self, note: str) -> None:
        self.notes[note] = None

    def _can_select(self, selector: str) -> bool:
        try:
            if selector.isprintable() and RuleFields.model_validate({"scope": selector}):
                return True
        except ValidationError:
            pass
        self._note(f"{selector} is left out: no selector can have that name.")
        return False


def _is_true(value: Any) -> bool:
    return text(value).lower() in ("true", "yes")


def _might_be_key(header: Parameter) -> bool:
    """Guess cautiously: taking a constant header for the key would make all payments one."""
    if _PER_REQUEST_HEADER.search(header.name):
        return True
    is_like = re.search(r"key$|request.?id$", header.name, re.I)
    return header.is_required and bool(is_like) and not _CONSTANT_HEADER.search(header.name)
