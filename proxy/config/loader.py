"""Makes `Settings` from a file, variables and flags, or reports all their errors at once."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from proxy.config.conflicts import errors_in, warnings_about
from proxy.config.document import Document, is_for_anchors
from proxy.config.errors import Diagnostic
from proxy.config.files import TopLevel, validate
from proxy.config.layers import LayeredRule, RuleSet
from proxy.config.settings import Service, Settings
from proxy.rules.rule import Rule

Flags = Mapping[str, str | int | Path | None]

VARIABLE_PREFIX = "IDEMPOTENCY_PROXY_"
# Each flag, which is also a variable, and the field of the file that it overrides.
FLAGS = {
    "upstream": ("upstream", "url"),
    "edition": ("edition",),
    "preset": ("preset",),
    "database_url": ("database", "url"),
    "data_dir": ("database", "data_dir"),
    "listen": ("listen",),
    "admin_listen": ("admin", "listen"),
    "workers": ("workers",),
}

_NO_UPSTREAM = "https://upstream.invalid"  # This name never resolves (RFC 6761).


class SettingsWithOrigins(NamedTuple):
    settings: Settings
    layered_rules: list[LayeredRule]  # Where each of `settings.rules` came from.

    def layers_of(self, rule: Rule) -> LayeredRule:
        return self.layered_rules[self.settings.rules.index(rule)]


def load(path: Path | None, flags: Flags | None = None, *, needs_upstream: bool = True) -> Settings:
    """Raises ConfigError. A command that never calls the backend passes `needs_upstream=False`."""
    return load_with_origins(path, flags, needs_upstream=needs_upstream).settings


def load_with_origins(
    path: Path | None, flags: Flags | None = None, *, needs_upstream: bool = True
) -> SettingsWithOrigins:
    """As `load`, but it also tells which line set each field of each rule."""
    document = Document(path)
    _apply_flags(document, flags or {})
    upstream = document.data.get("upstream") or {}
    if not needs_upstream and isinstance(upstream, dict) and "url" not in upstream:
        document.override(FLAGS["upstream"], _NO_UPSTREAM, "")

    names = [name for name in document.data if name not in ("defaults", "routes")]
    top_level = {name: document.data[name] for name in names if not is_for_anchors(name)}
    file = validate(TopLevel, top_level, document)
    rule_set = RuleSet(document)
    errors = [*document.errors, *errors_in(rule_set)]
    if file and file.listen.port and file.listen == file.admin.listen:
        field = ("listen",) if "listen" in document.data else ("admin", "listen")
        errors.append(document.diagnostic(field, "expected listen and admin.listen to differ"))
    if errors or file is None:
        raise document.exception(errors)

    warnings = dict.fromkeys(map(str, (*_warn_of_loop(document, file), *warnings_about(rule_set))))
    service = {name: getattr(file, name) for name in Service.model_fields}
    settings = Settings.model_construct(
        rules=tuple(each.rule for each in rule_set.layered_rules),
        warnings=tuple(warnings),
        files=tuple(dict.fromkeys(document.files)),
        **service,
    )
    return SettingsWithOrigins(settings, rule_set.layered_rules)


def _apply_flags(document: Document, flags: Flags) -> None:
    for name, location in FLAGS.items():
        source, value = f"--{name.replace('_', '-')}", flags.get(name)
        if value is None:
            source = VARIABLE_PREFIX + name.upper()
            value = os.environ.get(source)
            # An empty database URL is a secret that failed to arrive. Taking it for none would
            # give each proxy a database of its own.
            if value is None or (not value and name != "database_url"):
                continue
        text = str(value)
        if name == "data_dir" and text and not text.startswith("~"):
            text = str(Path(text).absolute())
        document.override(location, text, source)


def _warn_of_loop(document: Document, file: TopLevel) -> Iterator[Diagnostic]:
    own = {f"{host}:{file.listen.port}" for host in ("localhost", "127.0.0.1", "[::1]")}
    is_local = str(file.listen) in own or file.listen.host in ("0.0.0.0", "::")
    authority = file.upstream.url.partition("://")[2].partition("/")[0]
    if authority in (own if is_local else {str(file.listen)}):
        message = "this is the address in listen, so the proxy would forward to itself"
        yield document.diagnostic(FLAGS["upstream"], message)
