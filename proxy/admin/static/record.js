// One record: what it means, what to look up, and what can be done about it.

import { decide } from "./decide.js";
import { facts, untrusted, h, searchLink, value } from "./dom.js";
import { selectBox } from "./selection.js";
import { age, ago, plural, sentence, time } from "./words.js";

// By the first digit of the status. Only a success is green.
const STATUS_TONES = { 2: "good", 3: "info", 4: "warn", 5: "bad" };

/** `data` is what the page has loaded. In the list of doubts, a card can be selected and links to its history. */
export function recordCard(record, data, { isListed = false } = {}) {
  const rule = data.rules.find((each) => each.name === record.route);
  const mayDecide = data.overview.role === "decide";
  const { badge, meaning, choices = [] } = STATES[record.state](record, rule);
  const buttons = choices.filter((choice) => choice && mayDecide).map(([action, label]) =>
    h("button", { id: `${action}-${record.id}`, onclick: () => decide(action, record, data) }, label),
  );
  if (isListed) buttons.push(h("a", { id: `open-${record.id}`, href: searchLink(record.key) }, "History"));
  return h("article.card.record", { id: record.id, "data-item": true, tabindex: -1, "aria-labelledby": `key-${record.id}` },
    h("div.title", isListed && mayDecide && selectBox(record, data), h("h2", { id: `key-${record.id}` }, value(record.key)), badge),
    h("p.request", untrusted(`${record.method} ${record.path}`, "code"), " on route ", untrusted(record.route)),
    facts(meaning),
    buttons.length > 0 && h("div.buttons", buttons),
  );
}

const STATES = {
  in_doubt: (record, rule) => ({
    badge: h("span.badge.warn", `${record.reopened_at ? "Reopened, in" : "In"} doubt for ${age(record.in_doubt_since)}`),
    meaning: [
      ["Why", untrusted(sentence(record.doubt_reason))],
      record.past_doubt_reason && ["At first", untrusted(sentence(record.past_doubt_reason))],
      ["Look up", identifiers(record)],
      ["Probes", probes(record, rule)],
      unguarded(rule),
      lateSuccess(record) || (record.release_needs_force && ["Take care", "Its proxy may still send it until ", time(record.deadline_at), "."]),
      record.expires_at && ["Expires", "The key frees itself at ", time(record.expires_at), "."],
    ],
    choices: [["complete", "It happened: complete…"], ["release", "It did not: release…"]],
  }),

  in_flight: (record) => ({
    badge: h("span.badge.info", "In flight"),
    meaning: [
      ["Outcome", "Not known yet. The proxy is waiting for the backend, until ", time(record.deadline_at), " at most."],
      ["Look up", identifiers(record)],
    ],
  }),

  completed: (record, rule) => ({
    badge: h(`span.badge.${STATUS_TONES[Math.floor(record.status / 100)]}`, `Completed with ${record.status}`),
    meaning: [
      ["Outcome",
        record.can_reopen ? `A probe or an operator stored ${record.status} at ` : `The backend answered ${record.status} at `,
        time(record.completed_at), ". ",
        // A 200 may hold a decline, and the console never reads the response.
        "Whether money moved is in that response, and at the backend."],
      unguarded(rule) || ["Retries", record.has_answer ? "Get the stored response, and do not reach the backend." : "Get 410: the response was erased, or too large to keep."],
      lateSuccess(record),
      ["Look up", identifiers(record)],
      record.past_doubt_reason && ["Was in doubt", "From ", time(record.past_doubt_since), ". ", untrusted(sentence(record.past_doubt_reason))],
      record.probed_at && ["Last probe", lastProbe(record)],
      ["Expires", record.expires_at ? time(record.expires_at) : "Never."],
    ],
    choices: [
      record.can_reopen && ["reopen", "It is wrong: reopen…"],
      canErase(record) && ["erase", "Erase the response…"],
    ],
  }),
};

function unguarded(rule) {
  if (!rule || rule.mode === "enforce") return null;
  const why = rule.mode === "shadow" ? "in shadow mode, which only counts them" : "off";
  return ["Retries", `Reach the backend, and may be charged again: this route is ${why}.`];
}

const lateSuccess = ({ late_status }) => late_status && ["Take care", `The backend answered ${late_status}, but that response is not stored.`];

export const canErase = ({ state, has_answer, remembered }) =>
  state === "completed" && (has_answer || remembered === null || Object.keys(remembered).length > 0);

/** The values by which to look this payment up at the backend. */
function identifiers(record) {
  const remembered = record.remembered === null
    ? [["remembered", "Sealed under a key that this proxy does not have."]]
    : Object.entries(record.remembered).map(([name, text]) => [untrusted(name), value(text)]);
  return facts([
    ...remembered,
    ["received", time(record.claimed_at)],
    [h("abbr", { title: "The backend got this as X-Idempotency-Attempt" }, "attempt"),
      value(record.attempt), record.attempts > 1 && ` (the last of ${record.attempts})`],
  ]);
}

function probes(record, rule) {
  if (record.reopened_at) return "They leave a reopened record alone, so it takes a person.";
  if (rule && !rule.has_probe) return "This route has none, so it takes a person.";
  if (!record.probes) return rule?.probe?.borrow.length ? "Sent only when the caller retries." : "None has been sent yet.";
  return lastProbe(record);
}

function lastProbe(record) {
  return [
    record.probe_result?.startsWith("control failed") && [h("span.badge.bad", "Broken probe"), " "],
    record.probe_result ? untrusted(sentence(record.probe_result)) : "No result yet.",
    h("span.muted", ` Tried ${plural(record.probes, "time")}, the last `, ago(record.probed_at), "."),
  ];
}
