// Deciding one record, or many with a preview and a result for each.

import { call } from "./api.js";
import { decisionFor } from "./decisions.js";
import { askToConfirm, explainRefusal, inPlainWords, showDialog } from "./dialog.js";
import { facts, untrusted, h, value } from "./dom.js";
import { notify } from "./notices.js";
import { number, plural, time } from "./words.js";

const DECISIONS_PER_CALL = 500;

export function decide(action, record, { selected, rules, actions }) {
  const decision = decisionFor(action, [record], rules);
  const remembered = Object.entries(record.remembered ?? {}).map(([name, text]) => [untrusted(name), value(text)]);
  askToConfirm({
    decision,
    actions,
    title: decision.title,
    subject: h("div.subject", facts([["key", value(record.key)], ...remembered, ["request", untrusted(`${record.method} ${record.path}`, "code")]])),
    fields: decision.fields(record),
    confirmText: decision.confirm,
    name: () => value(record.key),
    async send(form) {
      const result = await call(`records/${record.id}/${action}`, { reason: form.get("reason"), ...decision.request(form, record) });
      return () => {
        selected.delete(record.id);
        if (result.decided) notify("info", "Nothing changed for ", value(record.key), ". ", explainRefusal(result));
        else notify("good", `${decision.past} `, value(record.key), `. ${decision.then}`);
        actions.reload();
      };
    },
  });
}

export async function decideMany(action, records, { selected, rules, actions }) {
  const decision = decisionFor(action, records, rules);
  const preview = h("div", h("p.hint", "Checking each of them…"));
  const results = new Map();
  const confirm = askToConfirm({
    decision,
    actions,
    title: `${decision.verb} ${plural(records.length, "payment")}?`,
    subject: preview,
    fields: decision.fields(null),
    confirmText: decision.verb,
    name: () => plural(records.length, "payment"),
    async send(form) {
      // Send only those that the preview showed as ready.
      const ready = records.filter(({ id }) => results.get(id).ok);
      const requests = ready.map((record) => ({ id: record.id, action, ...decision.request(form, record) }));
      await sendAll({ reason: form.get("reason") }, requests, results);
      for (const { id } of records) selected.delete(id);
      return () => showResults(decision, records, results, actions);
    },
  });
  confirm.disabled = true;
  try {
    const requests = records.map(({ id }) => ({ id, action, ...(action === "complete" && { status: 200 }) }));
    await sendAll({ reason: "preview", dry_run: true }, requests, results);
  } catch (failure) {
    return preview.replaceChildren(h("p.error", { role: "alert" }, "There is no preview, and nothing has changed. ", untrusted(inPlainWords(failure))));
  }
  const ready = countOk(results);
  preview.replaceChildren(
    h("p", { role: "status" }, `${number(ready)} of ${number(records.length)} can be ${decision.past.toLowerCase()}. Nothing has changed yet.`),
    resultList(records, results, "Ready"),
  );
  confirm.textContent = `${decision.verb} ${plural(ready, "payment")}`;
  confirm.disabled = ready === 0;
}

/** Throws only if the first call fails. After that, an error becomes the result of each decision that it affected. */
async function sendAll(request, requests, results) {
  for (let start = 0; start < requests.length; start += DECISIONS_PER_CALL) {
    const decisions = requests.slice(start, start + DECISIONS_PER_CALL);
    try {
      for (const result of (await call("decisions", { ...request, decisions })).results) results.set(result.id, result);
    } catch (failure) {
      if (start === 0 || request.dry_run) throw failure;
      for (const { id } of requests.slice(start)) results.set(id, { detail: "Not sent." });
      for (const { id } of decisions) results.set(id, failure);
      return;
    }
  }
}

// Erasing again succeeds, but it changes nothing, and `decided` then names who erased the record.
const isApplied = (result) => Boolean(result.ok && !result.decided);

const countOk = (results) => [...results.values()].filter(isApplied).length;

const isUnsure = ({ status, code }) => status === 0 || code === "database_unavailable";

/** Those that were refused come first. */
function resultList(records, results, okLabel) {
  const isOk = (record) => isApplied(results.get(record.id));
  const rows = records.toSorted((a, b) => isOk(a) - isOk(b)).map((record) =>
    h("li",
      isOk(record) ? h("span.badge.good", okLabel) : h("span.badge.bad", isUnsure(results.get(record.id)) ? "Unknown" : "Left"),
      h("span",
        value(record.key),
        Object.entries(record.remembered ?? {}).map(([name, text]) => h("span.muted", " · ", untrusted(`${name} ${text}`))),
        !isOk(record) && h("small", explainRefusal(results.get(record.id))),
        h("small.muted", untrusted(record.route), " · ", record.doubt_reason && [untrusted(record.doubt_reason), " · "], time(record.claimed_at)),
      ),
    ),
  );
  return h("ul.results", { tabindex: 0, "aria-label": "Each payment" }, rows);
}

function showResults(decision, records, results, actions) {
  const dialog = showDialog(
    h("div.stack",
      h("h2", { id: "results" }, `${decision.past} ${number(countOk(results))} of ${number(records.length)}`),
      resultList(records, results, decision.past),
      h("div.buttons", h("button.primary", { onclick: () => dialog.close() }, "Done")),
    ),
    actions.reload,
  );
}
