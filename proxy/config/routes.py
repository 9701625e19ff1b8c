"""The fields of a rule, as a file spells them. The descriptions become the reference page."""

from typing import Annotated, Any, get_args

from pydantic import field_validator

from proxy.config.callers import AuthorizeFields, CorsFields, ErrorFields
from proxy.config.faults import did_you_mean, one_of
from proxy.config.fields import (
    BARE_HEADING_IS_EMPTY,
    Boolean,
    Duration,
    Label,
    Many,
    Period,
    Section,
    Ttl,
    boolean_or,
    choice,
    integer,
    optional,
    setting,
)
from proxy.config.outcomes import OutcomeFields
from proxy.config.probes import ProbeFields
from proxy.config.tokens import JwtFields
from proxy.config.values import (
    AS_JSON,
    AS_TEMPLATE,
    AnySelector,
    DoubtStatuses,
    ErrorCode,
    KeySelectors,
    LookupPath,
    MemberPath,
    Methods,
    RememberedName,
    RoutePath,
    Statuses,
    StoredSelector,
)
from proxy.core.keying import KeyFormat, KeySpelling, UniqueKeys
from proxy.core.problems import ERROR_PLACEHOLDERS
from proxy.core.rules import Mode, ScopeRequired
from proxy.core.templates import names_in
from proxy.core.terms import Compare, OnDoubt

_Format = Annotated[KeyFormat, choice(*get_args(KeyFormat))]
_Spelling = Annotated[KeySpelling, choice(*get_args(KeySpelling))]
_Unique = Annotated[UniqueKeys, choice(*get_args(UniqueKeys))]
_ScopeRequired = Annotated[ScopeRequired, boolean_or("with_cookies")]
_AS_IN_THE_RULE = "In place of the rule's own."


class LookUpFields(Section):
    key: KeySelectors = optional(_AS_IN_THE_RULE)
    scope: Many[AnySelector] = optional(_AS_IN_THE_RULE)
    namespace: Many[AnySelector] = optional(_AS_IN_THE_RULE)
    format: _Format = optional(_AS_IN_THE_RULE)
    key_spelling: _Spelling = optional(_AS_IN_THE_RULE)
    unique_keys: _Unique = optional(_AS_IN_THE_RULE)


class RuleFields(Section):
    mode: Annotated[Mode, choice(*get_args(Mode))] = setting(
        "enforce",
        "`shadow` forwards everything and counts what `enforce` would have done. "
        "`off` lets requests stream through.",
    )
    methods: Methods = setting(["POST"], "The methods that the route matches.")
    key: KeySelectors = setting(
        ["header:Idempotency-Key", "header:X-Idempotency-Key"],
        "Where the key may be. A request with two different keys is refused.",
    )
    required: Boolean = setting(True, "Refuse a request with no key. If false, it goes unguarded.")
    format: _Format = setting(
        "any", "What a key must look like. Under the UUID formats, letter case does not count."
    )
    key_spelling: _Spelling = setting(
        "lenient", 'With `lenient`, a header with `k, k` or `"k";p=1` holds the key `k`.'
    )
    max_key_length: Annotated[int, integer(1, 10**9)] = setting(255, "In characters.")
    scope: Many[AnySelector] = setting(
        ["header:Authorization", "header:X-API-Key", "header:API-Key"],
        "What identifies the caller. Requests with none of these share one scope.",
    )
    scope_required: _ScopeRequired = setting(
        "with_cookies",
        "Refuse a request that has no `scope` value. `with_cookies`: only if it has a `Cookie`, "
        "and its key is not a version 4 or 7 UUID.",
    )
    namespace: Many[AnySelector] = setting([], "What divides one caller's keys.")
    unique_keys: _Unique = setting(
        "uuids",
        "Which keys are unique across callers, so that one under a new credential gets "
        "`caller_changed`. `uuids`: those that contain a UUID.",
    )
    also_look_up: LookUpFields | None = setting(
        None,
        "A further key scheme to look requests up under. Earlier ones are always looked up.",
    )
    compare: Annotated[Compare, choice(*get_args(Compare))] = setting(
        "canonical",
        "How a retry's body is compared with the first: by meaning (JSON, forms and multipart), "
        "by bytes, or not at all.",
    )
    ignore: Many[MemberPath] = setting(
        [], "Body fields that a `canonical` comparison leaves out, such as `meta.sent_at`."
    )
    ttl: Ttl = setting("24h", "How long an answer is replayed. After that, its key is free again.")
    wait: Duration = setting("0s", "How long a duplicate waits for a running attempt's answer.")
    timeout: Period = setting("30s", "When the caller gets `upstream_timeout`.")
    deadline: Period = setting(
        "5m",
        "When the proxy stops listening for a late answer, and the record goes into doubt. "
        "Counted, like `timeout`, from the start of the attempt; it may be the shorter.",
    )
    store_statuses: Statuses = setting(
        ["2xx", 302, 303],
        "Answers that are stored and replayed. One in neither list frees the key.",
    )
    doubt_statuses: DoubtStatuses = setting(
        ["server_errors"],
        "Answers that leave the outcome unknown; this list wins. `server_errors` is every 5xx but "
        "501, a 503 with `Retry-After`, and those in `store_statuses`.",
    )
    outcomes: Many[OutcomeFields] = setting(
        [], "What an answer means. The first match wins; with none, the status lists decide."
    )
    on_doubt: Annotated[OnDoubt, choice(*get_args(OnDoubt))] = setting(
        "hold",
        "`hold` keeps the key until a probe or an operator settles it. `retry` forwards a retry, "
        "for a backend that deduplicates. `expire` frees the key after `ttl`, for a route that "
        "moves no money.",
    )
    replay_merge: Annotated[dict[str, Any], AS_JSON, BARE_HEADING_IS_EMPTY] = setting(
        {}, "Members to set in a replayed JSON object. The rest stays exact."
    )
    errors: Annotated[dict[ErrorCode, ErrorFields], BARE_HEADING_IS_EMPTY] = setting(
        {}, "Your own wording of the proxy's errors, by code."
    )
    error_body: Annotated[dict[str, Any], AS_TEMPLATE, BARE_HEADING_IS_EMPTY] = setting(
        {},
        "Members to set in the proxy's errors. `{code}`, `{detail}`, `{status}` and `{title}` "
        "are filled in.",
    )
    cors: CorsFields | None = setting(None, "Lets pages on other origins read errors and replays.")
    ask_unencoded: Boolean = setting(
        True, "Ask the backend for an uncompressed answer. If false, `Accept-Encoding` is kept."
    )
    remember: Annotated[dict[RememberedName, StoredSelector], BARE_HEADING_IS_EMPTY] = setting(
        {}, "Values kept with the record, for operators and for `probe`."
    )
    probe: ProbeFields | None = setting(None, "The backend's status endpoint, to settle doubt.")
    authorize: AuthorizeFields | None = setting(
        None, "The backend's endpoint that says who is calling, for `auth:` and `auth_body:`."
    )
    jwt: JwtFields | None = setting(None, "Verifies the caller's token, for `jwt:` selectors.")

    @field_validator("error_body")
    @classmethod
    def _has_known_placeholders(cls, members: dict[str, Any]) -> dict[str, Any]:
        known = [f"{{{name}}}" for name in ERROR_PLACEHOLDERS]
        for name in names_in(members):
            if name not in ERROR_PLACEHOLDERS:
                hint = did_you_mean(f"{{{name}}}", known)
                raise ValueError(f"expected no placeholder but {one_of(known)}{hint}")
        return members


class Route(RuleFields):
    name: Label | None = setting(None, "The label in metrics and logs. If absent, the path.")
    path: RoutePath = setting(
        ...,
        "`{name}` and `*` match one segment, a final `**` any rest. Text may stand beside a "
        "name: `{id}:capture`.",
    )
    lookup: LookupPath | None = setting(
        None, "A path with `{key}`. A GET on it tells a caller what became of its key."
    )
