"""Which earlier key schemes these rules still look up, and whether a start would be refused."""

from proxy.doctor.findings import Finding, error, listed, note, ok
from proxy.rules.rule import Rule
from proxy.store import Store
from proxy.store.route_tables import describe_refusal, describe_until


async def examine(store: Store, rules: tuple[Rule, ...]) -> list[Finding]:
    changes = await store.route_tables.preview(rules)
    if refusal := describe_refusal(changes):
        first, *lines, advice = refusal.splitlines()
        finding = error("key-change", f"A start or reload would be refused. {first}", advice)
        findings = [finding._replace(lines=tuple(map(str.strip, lines)))]
    else:
        findings = [ok("key-change", "These rules find every live record.")]

    # Several remembered tables can hold the same scheme. The one that lasts longest counts.
    by_text = {str(each): each for each in sorted(changes, key=lambda each: each.needed_until(0))}
    if by_text:
        finding = note(
            "earlier-schemes",
            "Requests are also looked up under other key schemes that proxies have run with:",
            "Nothing needs doing. Each ends by itself, a day after the last proxy ran with it at "
            "the earliest, once no live record needs it.",
        )
        lines = [f"{text} ({describe_until(each)})" for text, each in sorted(by_text.items())]
        findings.append(finding._replace(lines=tuple(lines)))
    if names := [rule.name for rule in rules if rule.also_look_up and rule.mode != "off"]:
        message = f"On {listed(names)}: also_look_up costs each payment two more round trips."
        advice = "You can delete it. The database remembers a scheme for as long as it is needed."
        findings.append(note("also-look-up", message, advice))
    return findings
