"""A rule: everything that says how requests on one route are guarded.

Each field is declared once, here. `RuleFields` are those that may stand under `defaults` or on a
route, and `RouteFields` adds those that only a route has. Their descriptions become
docs/reference.md and config/schema.json. `Rule` is what the proxy applies: a route with its
defaults filled in, and with cached properties for what requests would otherwise work out each time.
"""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from proxy.core.records import Compare, OnDoubt, RecordPolicy
from proxy.fields.scalars import (
    Boolean,
    Choice,
    Count,
    Duration,
    Label,
    Many,
    Map,
    Period,
    Section,
    Ttl,
    boolean_or,
    optional,
    setting,
)
from proxy.rules.keys import (
    DEFAULT_SCOPE,
    USUAL_CREDENTIALS,
    KeyFormat,
    KeyScheme,
    KeySpelling,
    UniqueKeys,
    mark_of,
    spelled,
)
from proxy.rules.outcomes import Outcome
from proxy.rules.probe import Probe
from proxy.rules.sections import Authorize, Cors, ErrorStyle, Jwt
from proxy.rules.selectors import VOUCHED, Selector
from proxy.rules.values import (
    AnySelector,
    DoubtStatuses,
    EchoSelector,
    ErrorCode,
    ErrorMembers,
    Ignored,
    JsonMembers,
    KeySelectors,
    LookupPath,
    Methods,
    RememberedName,
    RoutePath,
    Statuses,
    StoredSelector,
)

Mode = Literal["enforce", "shadow", "off"]

# Where a caller's credential usually is, when `authorize` and not the proxy knows which counts.
_POSSIBLE_CREDENTIALS = [*USUAL_CREDENTIALS, Selector("header", "cookie")]
_REQUEST_ID = Selector("header", "x-request-id")  # Gateways add it to every request.

_ScopeRequired = Annotated[bool | Literal["with_cookies"], boolean_or("with_cookies")]
_AS_IN_THE_RULE = "Replaces the route's own value in this lookup."


class KeySchemeFields(Section):
    """The fields that make up a key scheme, as `also_look_up` can override them."""

    key: KeySelectors = optional(_AS_IN_THE_RULE)
    scope: Many[AnySelector] = optional(_AS_IN_THE_RULE)
    namespace: Many[AnySelector] = optional(_AS_IN_THE_RULE)
    format: Choice[KeyFormat] = optional(_AS_IN_THE_RULE)
    key_spelling: Choice[KeySpelling] = optional(_AS_IN_THE_RULE)
    unique_keys: Choice[UniqueKeys] = optional(_AS_IN_THE_RULE)


class RuleFields(Section):
    mode: Choice[Mode] = setting(
        "enforce",
        "`enforce` guards requests. `shadow` forwards everything, and counts what `enforce` "
        "would have done. `off` lets requests stream through.",
    )
    methods: Methods = setting(["POST"], "The methods that the route matches.")

    # How a request's record is found.
    key: KeySelectors = setting(
        ["header:Idempotency-Key", "header:X-Idempotency-Key"],
        "Where to look for the key. A request with two different keys is rejected.",
    )
    required: Boolean = setting(
        True, "Reject a request that has no key. If false, it is forwarded unguarded."
    )
    format: Choice[KeyFormat] = setting(
        "any", "What a key must look like. Under the UUID formats, letter case does not count."
    )
    key_spelling: Choice[KeySpelling] = setting(
        "lenient", 'With `lenient`, a header with `k, k` or `"k";p=1` holds the key `k`.'
    )
    max_key_length: Count = setting(255, "The longest key, in characters.")
    scope: Many[AnySelector] = setting(
        list(DEFAULT_SCOPE),
        "What identifies the caller. Requests with none of these values count as one caller.",
    )
    scope_required: _ScopeRequired = setting(
        "with_cookies",
        "Reject a request that has no `scope` value. `with_cookies` does so only if it has a "
        "`Cookie`, and its key is not a version 4 or 7 UUID.",
    )
    namespace: Many[AnySelector] = setting(
        [], "Values that divide one caller's keys, such as a connected account."
    )
    unique_keys: Choice[UniqueKeys] = setting(
        "uuids",
        "Which keys belong to the first caller that uses them, so that any other gets "
        "`caller_changed`. `uuids` means keys that contain a UUID.",
    )
    credentials_change: Boolean = setting(
        True,
        "If true, the same key and request under a new credential get `caller_changed`. Set it "
        "to false if each credential is an account of its own.",
    )
    also_look_up: KeySchemeFields | None = setting(
        None,
        "Another key scheme to look requests up under. Schemes that a proxy has run with are "
        "looked up without this.",
    )

    # What makes a retry the same request, and how long things may take.
    compare: Choice[Compare] = setting(
        "canonical",
        "How a retry's body is compared with the first. `canonical` compares the meaning of "
        "JSON, forms, multipart, XML and JWTs, even under gzip or deflate. `bytes` compares the "
        "bytes, and `none` skips the body.",
    )
    ignore: Many[Ignored] = setting(
        [],
        "Parts of a request that may change between tries: a field of a JSON, form, multipart, "
        "XML or JWT body, such as `meta.sent_at`; a query parameter, such as `query:nonce`; or "
        "`query:**` for the whole query. Body fields need `compare: canonical`.",
    )
    ttl: Ttl = setting("24h", "How long a response is replayed. After that, its key is free again.")
    wait: Duration = setting("10s", "How long a duplicate waits for a running attempt to end.")
    timeout: Period = setting(
        "30s", "How long a caller waits for the backend before it gets `upstream_timeout`."
    )
    deadline: Period = setting(
        "5m",
        "How long the proxy waits for a late response before the record goes into doubt. Like "
        "`timeout`, it counts from the start of the attempt. It may be the shorter of the two.",
    )

    # What the backend's response means.
    store_statuses: Statuses = setting(
        ["2xx", 302, 303],
        "Statuses that are stored and replayed. A status that is neither here nor in "
        "`doubt_statuses` frees the key.",
    )
    doubt_statuses: DoubtStatuses = setting(
        ["server_errors"],
        "Statuses that put the record in doubt, even if `store_statuses` has them. "
        "`server_errors` means 408, 499 and every 5xx, except 501, a 503 with `Retry-After`, and "
        "those in `store_statuses`.",
    )
    store_reported_work: Boolean = setting(
        True,
        "Store a 4xx whose JSON has a `status` or `state` that means done or pending, as with "
        "3-D Secure or a partly paid batch.",
    )
    outcomes: Many[Outcome] = setting(
        [],
        "Conditions that say what a response means. The first match wins. If none matches, the "
        "status lists decide.",
    )
    on_doubt: Choice[OnDoubt] = setting(
        "hold",
        "`hold` keeps the key until a probe or an operator settles it. `retry` forwards a retry, "
        "for a backend that deduplicates. `expire` frees the key after `ttl`, for a route that "
        "moves no money.",
    )

    # How replays and the proxy's own errors look.
    replay_merge: JsonMembers = setting(
        {}, "Members to set in a replayed JSON object. The rest of it is unchanged."
    )
    replay_echo: Many[EchoSelector] = setting(
        [], "`body:` members and `header:` values to copy from the retry into the replay."
    )
    on_outage: Choice[Literal["refuse", "forward"]] = setting(
        "refuse",
        "What happens while the database is down. `refuse` responds with 503. `forward` sends "
        "the request on unguarded, for a sender that never retries.",
    )
    errors: Map[ErrorCode, ErrorStyle] = setting(
        {}, "Your own wording of the proxy's errors, by code."
    )
    error_body: ErrorMembers = setting(
        {},
        "Members to set in the proxy's errors. `{code}`, `{detail}`, `{status}`, `{title}` and "
        "`{type}` are filled in.",
    )
    cors: Cors | None = setting(None, "Lets pages on other origins read errors and replays.")
    ask_unencoded: Boolean = setting(
        True,
        "Ask the backend for an uncompressed response. If false, the caller's `Accept-Encoding` "
        "is passed on.",
    )

    # How a doubt is settled, and who vouches for the caller.
    remember: Map[RememberedName, StoredSelector] = setting(
        {},
        "Request values to keep with the record, so that an operator or a `probe` can look the "
        "payment up.",
    )
    probe: Probe | None = setting(
        None, "How to ask the backend whether a payment in doubt was made."
    )
    authorize: Authorize | None = setting(
        None, "The backend's endpoint that says who is calling, for `auth:` and `auth_body:`."
    )
    jwt: Jwt | None = setting(None, "Verifies the caller's token, for `jwt:` selectors.")


class RouteFields(RuleFields):
    name: Label | None = setting(None, "The label in metrics and logs. If absent, the path.")
    path: RoutePath = setting(
        ...,
        "The path to match. `{name}` and `*` match one segment, and a final `**` matches the "
        "rest. A name may have text beside it, as in `{id}:capture`.",
    )
    lookup: LookupPath | None = setting(
        None, "A path with `{key}`. A GET on it tells a caller what became of its key."
    )


class Rule(RouteFields):
    """A route with every field resolved from the layers of the file, ready to apply."""

    name: str = ""
    is_fallback: bool = False  # It is the rule for requests that match no route.
    place: str = ""  # The file and line of the route, for messages.

    # Rules are keys in caches and tables, where comparing every field would be slow.
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def with_changes(self, **changes: Any) -> Self:
        """A changed copy. Unlike `model_copy`, it does not carry the cached properties over."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_construct(**fields | changes)

    @cached_property
    def policy(self) -> RecordPolicy:
        """The fields that are stored with each record, so that a reload does not alter them."""
        return RecordPolicy(self.compare, self.ignore, self.ttl, self.deadline, self.on_doubt)

    @cached_property
    def key_scheme(self) -> KeyScheme:
        """How a request's key and caller are turned into a record's id."""
        return KeyScheme(**{name: getattr(self, name) for name in KeySchemeFields.model_fields})

    @cached_property
    def schemes(self) -> tuple[KeyScheme, ...]:
        """Its own key scheme, and that of `also_look_up` if it would find other records."""
        own, fields = self.key_scheme, self.also_look_up
        if fields is None:
            return (own,)
        other = replace(own, **{name: getattr(fields, name) for name in fields.model_fields_set})
        if self.is_fallback:
            other = replace(other, key=fallback_keys(other.key), format="any")
        is_another = other.key and other.stored(self.path) != own.stored(self.path)
        return (own, other) if is_another else (own,)

    @cached_property
    def stored_schemes(self) -> tuple[str, ...]:
        """Each of `schemes` as the text that the database keeps."""
        return tuple(each.stored(self.path) for each in self.schemes)

    @cached_property
    def scheme_marks(self) -> tuple[str, ...]:
        """A short digest of each of `stored_schemes`."""
        return tuple(map(mark_of, self.stored_schemes))

    @cached_property
    def scheme_mark(self) -> str:
        return self.scheme_marks[0]

    def lacks_for(self, scheme: KeyScheme) -> str | None:
        """The field that this rule would need in order to work out a scheme's ids, if any."""
        for selector in scheme.vouched_selectors:
            if selector.source == "jwt" and self.jwt is None:
                return "jwt"
            if selector.source != "jwt" and self.authorize is None:
                return "authorize"
        return None

    @cached_property
    def scope_selectors(self) -> frozenset[Selector]:
        """Every `scope` and `namespace` selector, of all its key schemes."""
        return frozenset(each for scheme in self.schemes for each in scheme.scope_parts.values())

    @cached_property
    def body_fields(self) -> tuple[str, ...]:
        """The paths that must be read from a request's body."""
        return tuple(each.name for each in self._selectors if each.source == "body")

    @cached_property
    def parses_body(self) -> bool:
        """Otherwise a request's body is at most hashed."""
        return bool(self.body_fields) or self.compare == "canonical"

    @cached_property
    def vouched_selectors(self) -> tuple[Selector, ...]:
        """The selectors that read a verified token, or the response of `authorize`."""
        return tuple(each for each in self._selectors if each.source in VOUCHED)

    @cached_property
    def tenant_selectors(self) -> tuple[Selector, ...]:
        """Tells callers apart for admission, before the body is read or a token is verified."""
        scope = self.key_scheme.scope
        in_head = [each for each in scope if each.source not in ("body", *VOUCHED)]
        if any(each.source in VOUCHED for each in scope):
            in_head += [self.jwt.source] if self.jwt else _POSSIBLE_CREDENTIALS
        return tuple(in_head)

    @cached_property
    def remembered_from(self) -> dict[str, str]:
        """Where each remembered value comes from, as the text that is stored with it."""
        return {name: spelled(each, self.path) for name, each in self.remember.items()}

    @cached_property
    def _selectors(self) -> list[Selector]:
        return sorted({*self.key_scheme.selectors, *self.remember.values()})


def fallback_keys(selectors: tuple[Selector, ...]) -> tuple[Selector, ...]:
    """The key selectors for unmatched requests. An X-Request-Id alone does not opt in."""
    return tuple(each for each in selectors if each.source == "header" and each != _REQUEST_ID)
