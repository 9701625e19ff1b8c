// This proxy's counters: outcomes, and what shadow mode found.

import { untrusted, h } from "./dom.js";
import { number, plural } from "./words.js";

const OUTCOMES = {
  forwarded: ["info", "Sent to the backend, which answered."],
  replayed: ["good", "Repeats that got the stored response."],
  passthrough: ["plain", "Not guarded, and streamed through."],
  in_progress: ["good", "Repeats that met their first request still running."],
  outcome_unknown: ["warn", "Repeats that met a record in doubt."],
  response_unavailable: ["plain", "Repeats whose stored response is gone."],
  caller_changed: ["warn", "Repeats under another credential."],
  token_invalid: ["plain", "Refused for a missing or bad token."],
  key_reused: ["plain", "A known key with a different request."],
  key_missing: ["plain", "Refused for lack of a key."],
  key_invalid: ["plain", "Refused for a malformed key."],
  upstream_failed: ["warn", "The backend's response was lost."],
  upstream_timeout: ["warn", "The backend did not answer in time."],
  upstream_unreachable: ["bad", "Not sent: the backend could not be reached."],
  database_unavailable: ["bad", "Not sent: the key could not be checked."],
  authorizer_unavailable: ["bad", "Not sent: the caller could not be identified."],
  overloaded: ["bad", "Not sent: the proxy was at its limit."],
};

function bar(share, tone) {
  const fill = h(`span.fill.${tone}`);
  fill.style.width = `${(share * 100).toFixed(1)}%`;
  return h("span.bar", { "aria-hidden": "true" }, share > 0 && fill);
}

export function outcomesPanel({ outcomes }, { explained = false } = {}) {
  const total = Object.values(outcomes).reduce((sum, count) => sum + count, 0);
  const rows = Object.entries(outcomes).map(([outcome, count]) => {
    const [tone, meaning = "Refused before the key was claimed."] = OUTCOMES[outcome] ?? ["plain"];
    return h("li", { title: meaning },
      h("span", outcome.replaceAll("_", " "), explained && h("small", meaning)),
      h("span.figure", number(count)),
      bar(count / total, tone),
    );
  });
  return h("section.card",
    h("h2", "Outcomes"),
    h("p.hint", `${total ? plural(total, "request") : "No requests"} since this proxy started.`),
    total > 0 && h("ul.chart", rows),
  );
}

export function shadowPanel({ shadow }) {
  const rows = shadow.map(({ route, requests, duplicates, refused, kinds }) =>
    h("li",
      h("span", untrusted(route), refused > 0 && h("small", `${number(refused)} more would be refused.`)),
      h("span.figure", number(duplicates), h("span.muted", ` of ${number(requests)}`)),
      bar(requests && duplicates / requests, "warn"),
      h("p.kinds", Object.entries(kinds).map(([kind, count]) =>
        h("small", { title: OUTCOMES[kind]?.[1] ?? false }, `${number(count)} ${kind.replaceAll("_", " ")}`),
      )),
    ),
  );
  return h("section.card",
    h("h2", "Duplicates in shadow mode"),
    h("p.hint", shadow.length ? "These reached the backend. Enforcing would have stopped them." : "No request has met a route in shadow mode."),
    shadow.length > 0 && h("ul.chart", rows),
  );
}

export function unguardedPanel({ unguarded_writes: count }) {
  return h("section.card",
    h("h2", "Unguarded writes"),
    h("p.hint", count
      ? `${plural(count, "write")} went by with no rule as a guard. If any moves money, it needs a route and a key.`
      : "No POST, PUT, PATCH or DELETE went by without a rule."),
  );
}

export function alarms({ recent_late_successes: late, failing_controls: routes }) {
  return [
    late > 0 && h("p.banner",
      `In the last 24 hours, ${plural(late, "payment")} succeeded after being decided otherwise. `,
      "A retry may have charged again: look for “Late success” in the ", h("a", { href: "#/audit?action=late_success" }, "audit trail"), ".",
    ),
    routes.map((route) => h("p.banner",
      "The probe of route ", untrusted(route, "code"), " fails its control, so it frees no key: it cannot find a payment ",
      "that is known to be paid. Check its path, host and credential.",
    )),
  ];
}
