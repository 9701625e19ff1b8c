// Entries of the audit trail.

import { untrusted, h, searchLink, value } from "./dom.js";
import { ago, time } from "./words.js";

// None of these is green, because a completion may have stored a decline.
const ACTIONS = {
  release: ["info", "Released"],
  complete: ["info", "Completed"],
  reopen: ["warn", "Reopened"],
  erase: ["plain", "Erased"],
  late_success: ["bad", "Late success"],
  history_loss: ["bad", "Lost commits"],
  resume: ["warn", "Resumed"],
};

/** `isFullPage` is for the audit page, where each entry can take the focus and shows its exact time. */
export function auditList(entries, { isFullPage = false } = {}) {
  return h("ol.trail", entries.map((entry) => {
    const [tone, label] = ACTIONS[entry.action] ?? ["plain", entry.action];
    const id = `${entry.action}-${entry.record}-${entry.at}`;
    return h("li", isFullPage ? { id, "data-item": true, tabindex: -1 } : {},
      h(`span.badge.${tone}`, entry.forced ? `${label} by force` : label, entry.status && ` with ${entry.status}`),
      h("div.what", entry.route !== "" && [ // A loss and a resumption are about no one record.
        h("a", { id: `open-${id}`, href: searchLink(entry.key) }, untrusted(entry.key, "code")),
        h("small", "route ", untrusted(entry.route)),
        h("small", "attempt ", value(entry.attempt)),
      ]),
      h("p.reason", untrusted(entry.reason)),
      h("p.by", untrusted(entry.actor), " · ", isFullPage ? time(entry.at) : ago(entry.at)),
    );
  }));
}
