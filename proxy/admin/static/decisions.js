// Each kind of decision: what its dialog says and asks, and the request that the form becomes.
// `unguarded` replaces the sentences that are not true on a route that is in shadow mode, or off.

import { field, h } from "./dom.js";
import { time } from "./words.js";

const NOT_GUARDED = "While a route is in shadow mode or off, a retry still reaches the backend, and may be charged again.";

/** The decision, in words that are true for all of these records. */
export function decisionFor(action, records, rules) {
  const unguardedRoutes = rules.filter((rule) => rule.mode !== "enforce").map((rule) => rule.name);
  const isUnguarded = records.some((record) => unguardedRoutes.includes(record.route));
  return { ...DECISIONS[action], ...(isUnguarded && DECISIONS[action].unguarded) };
}

const DECISIONS = {
  release: {
    title: "Release this key?",
    effect: "The proxy forgets the attempt, and the caller's next retry goes to the backend as a new payment.",
    risk: "If the payment did happen, or the backend is still working on it, the customer is charged twice.",
    example: "Not in the backend or at the acquirer; ticket 4821",
    confirm: "Release the key",
    verb: "Release",
    past: "Released",
    then: "Its next retry will reach the backend.",
    fields: (record) => record?.release_needs_force && h("label.check",
      h("input", { type: "checkbox", name: "force", required: true }),
      record.late_status
        ? h("span", `Force it. The backend answered ${record.late_status} after all. I know that this payment has been undone.`)
        : h("span", "Force it. The proxy that holds this request is silent, but could send it until ",
          time(record.deadline_at), ". I know that it is dead, not paused."),
    ),
    request: (form) => ({ force: form.has("force") }),
  },
  complete: {
    title: "Complete this payment?",
    effect: "Every retry with the key gets the response below, and none reaches the backend.",
    risk: "If the payment did not happen, the caller will believe that it did. Reopening cannot take back what it was told.",
    example: "Found at the backend as pay_8317, captured",
    confirm: "Store this response",
    verb: "Complete",
    past: "Completed",
    then: "Its retries will get your response.",
    unguarded: {
      effect: `The response below is stored. ${NOT_GUARDED}`,
      then: NOT_GUARDED,
    },
    fields: () => [
      h("div.pair",
        field("Status", h("input", { name: "status", type: "number", min: 200, max: 599, value: 200, required: true })),
        field("Headers, one on each line", code("headers", 2, "Content-Type: application/json")),
      ),
      field("Body, as the backend would have answered", code("body", 4, "")),
      h("p.hint", "In the body and the headers, the payment's {key}, {attempt} and remembered values, such as {order}, are filled in."),
    ],
    request: responseIn,
  },
  reopen: {
    title: "Reopen this payment?",
    effect: "Its response is deleted and it goes back into doubt, until a person decides. Probes and reports leave it alone.",
    risk: "A caller that has retried since has already had that response.",
    example: "pay_8317 belongs to another order",
    confirm: "Reopen it",
    past: "Reopened",
    then: "It is in doubt again.",
    fields: () => null,
    request: () => ({}),
  },
  erase: {
    title: "Erase this response?",
    effect: "The stored response and the remembered values are deleted. The key stays taken, so a retry gets 410 and is not charged.",
    risk: "It cannot be undone. The key and the path stay until the record expires, and the key stays in the audit trail.",
    example: "Erasure request 2291",
    confirm: "Erase the response",
    verb: "Erase",
    past: "Erased",
    then: "The key stays taken.",
    unguarded: {
      effect: `The stored response and the remembered values are deleted. ${NOT_GUARDED}`,
      then: NOT_GUARDED,
    },
    fields: () => null,
    request: () => ({}),
  },
};

const code = (name, rows, text) => h("textarea.code", { name, rows, spellcheck: "false", autocapitalize: "off" }, text);

/** The API fills in the placeholders. It would store a mistyped one as it is, so that is caught here. */
function responseIn(form, record) {
  const headers = new Map();
  for (const line of form.get("headers").split("\n").filter((each) => each.trim())) {
    const [, name, text] = line.match(/^([^:]+):(.*)$/) ?? [];
    if (!name || headers.has(name)) throw new Error("headers: expected Name: value on each line, and each name once");
    headers.set(name, text.trim());
  }
  const [status, template] = [Number(form.get("status")), form.get("body")];
  const isJson = /^content-type:.*\bjson\b/im.test(form.get("headers"));
  if (isJson && status !== 204) {
    try {
      JSON.parse(template);
    } catch {
      throw new Error("body: the Content-Type says JSON, and this is not JSON");
    }
  }
  const names = Object.keys({ ...record.remembered, key: "", attempt: "" });
  for (const part of ["headers", "body"]) {
    for (const [, name] of form.get(part).matchAll(/\{([A-Za-z_][\w-]*)\}/g)) {
      if (!names.includes(name)) throw new Error(`${part}: the payment ${record.key} has no value for {${name}}`);
    }
  }
  return { status, headers: Object.fromEntries(headers), body: template };
}
