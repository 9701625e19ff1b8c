// One route's rule, in words.

import { facts, untrusted, h } from "./dom.js";
import { duration } from "./words.js";

const MODES = { enforce: ["good", "Enforced"], shadow: ["warn", "Shadow"], off: ["plain", "Off"] };
const FORMATS = { any: "", uuid: ", a UUID", uuid4: ", a version 4 UUID" };
const COMPARISONS = { canonical: "Compared by meaning", bytes: "Compared byte for byte", none: "Not compared" };
const ON_DOUBT = {
  hold: "Held until it is settled.",
  retry: "A retry is forwarded again.",
  expire: "Held until it is settled, or its ttl has passed.",
};

const UNIQUE_KEYS = { never: "", uuids: " A key with a UUID is unique across callers.", always: " Keys are unique across callers." };
const SCOPE_REQUIRED = { true: " It is required.", false: " It is not required.", with_cookies: " It is required of requests with cookies." };
const ASKS = { backend: "the backend", url: "another server", sql: "a database, by SQL" };

const json = (members) => Object.keys(members).length > 0 && untrusted(JSON.stringify(members), "code");

const codes = (texts) => texts.map((text, index) => [index > 0 && ", ", untrusted(text, "code.item")]);

export function ruleCard(rule) {
  const [tone, mode] = MODES[rule.mode];
  return h("article.card.record",
    h("div.title", h("h2", untrusted(rule.name)), h(`span.badge.${tone}`, mode)),
    h("p.request", untrusted(`${rule.methods.join(", ")} ${rule.path}`, "code")),
    rule.is_fallback && h("p.hint", "For requests that have a key and match no route."),
    rule.mode === "shadow" && h("p.hint", "Forwards everything, and counts what these terms would do."),
    rule.mode === "off" ? h("p.hint", "Streams through, unguarded.") : facts(terms(rule)),
  );
}

function terms(rule) {
  const remembered = Object.entries(rule.remember).map(([name, selector]) => `${name}=${selector}`);
  const kept = rule.ttl_seconds === null ? "ever" : duration(rule.ttl_seconds);
  return [
    ["Key", codes(rule.key), ` (${rule.required ? "required" : "optional"}${FORMATS[rule.format]}, up to ${rule.max_key_length} characters)`,
      rule.key_spelling === "lenient" && ". Its spelling is read leniently."],
    ["Caller",
      rule.scope.length ? [codes(rule.scope), ".", SCOPE_REQUIRED[rule.scope_required]] : "All callers share their keys.",
      rule.has_authorize && " The backend is asked first.", UNIQUE_KEYS[rule.unique_keys]],
    rule.jwt && ["Token", "A JWT in ", codes([rule.jwt.source]), ", checked by ", codes([rule.jwt.keys]),
      rule.jwt.issuer && [", from ", codes([rule.jwt.issuer])], rule.jwt.audience.length > 0 && [", for ", codes(rule.jwt.audience)], "."],
    rule.also_look_up && ["Also finds", codes(differences(rule.also_look_up, rule))],
    rule.namespace.length > 0 && ["Namespace", codes(rule.namespace)],
    ["Body", COMPARISONS[rule.compare], rule.ignore.length > 0 && [", without ", codes(rule.ignore)], "."],
    ["Stores", `${rule.store_statuses.join(", ") || "Nothing"}, for ${kept}.`],
    rule.outcomes.length > 0 && ["Outcomes", outcomes(rule.outcomes)],
    json(rule.replay_merge) && ["Replays add", json(rule.replay_merge)],
    json(rule.error_body) && ["Errors add", json(rule.error_body)],
    ["Timing",
      `Timeout ${duration(rule.timeout_seconds)}, deadline ${duration(rule.deadline_seconds)}. `,
      rule.wait_seconds ? `A duplicate waits ${duration(rule.wait_seconds)}.` : "A duplicate does not wait."],
    ["Doubt", `After ${["a lost response", ...rule.doubt_statuses].join(" or ").replace("server_errors", "a server error")}. ${ON_DOUBT[rule.on_doubt]}`],
    ["Probe", probe(rule)],
    remembered.length > 0 && ["Remembers", codes(remembered)],
    rule.lookup && ["Lookup", codes([`GET ${rule.lookup}`])],
    rule.cors && ["CORS", codes(rule.cors.origins), rule.cors.credentials && ", with credentials"],
    !rule.ask_unencoded && ["Encoding", "Accept-Encoding goes to the backend as it came."],
  ];
}

function differences(other, rule) {
  const changed = Object.entries(other).filter(([name, setting]) => String(setting) !== String(rule[name]));
  return changed.map(([name, setting]) => `${name}: ${String(setting) || "none"}`);
}

function outcomes(entries) {
  return entries.map(({ status, headers, body, text, then, store_as }) => {
    const members = Object.entries({ ...headers, ...body }).map(([name, values]) => `${name}=${values.map(String).join("|")}`);
    const parts = [status?.join("|"), ...members, text !== null && `“${text}”`].filter(Boolean);
    return h("p", parts.length ? codes(parts) : "Anything", `: ${then}`, store_as && ` as ${store_as}`);
  });
}

function probe({ probe, absent_after_seconds: seconds }) {
  if (!probe) return "None.";
  return [
    `Asks ${ASKS[probe.asks]}${probe.method ? ` by ${probe.method}` : ""}`,
    probe.host === "payment" && ", under the payment's Host",
    probe.borrow.length > 0 && [", with a retry's ", codes(probe.borrow)],
    probe.pick && [", and picks ", codes([probe.pick])],
    probe.rate ? `, at most ${probe.rate} times a second. ` : ". ",
    seconds === null ? "It completes a record, but never frees a key." : `It believes “not found” ${duration(seconds)} after the deadline`,
    seconds !== null && (probe.control ? ", if it passes its control." : ", with no control."),
    outcomes(probe.outcomes),
  ];
}
