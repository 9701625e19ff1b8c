// Each page: what it loads, and how it shows that.

import { call, list } from "./api.js";
import { auditList } from "./audit.js";
import { decideMany } from "./decide.js";
import { empty, h, heading, untrusted, value } from "./dom.js";
import { auditFilter, auditParameters, doubtFilter, doubtParameters, filterLink, isFiltered } from "./filter.js";
import { lossBanner } from "./losses.js";
import { canErase, recordCard } from "./record.js";
import { ruleCard } from "./rules.js";
import { selectionBar } from "./selection.js";
import { alarms, outcomesPanel, shadowPanel, unguardedPanel } from "./traffic.js";
import { number, plural, roughly, sentence } from "./words.js";

const RECENT_DECISIONS = 3;
const CAUSES_SHOWN = 8;
// A page loads all its records, up to this many, so that its count is exact and "Select all" takes just those.
const MAX_RECORDS = 10_000;
const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;

const showMore = (actions) => h("button.more", { id: "more", onclick: actions.showMore }, "Show more");

function cards(data, options) {
  const { records: { items }, count, actions } = data;
  return [items.slice(0, count).map((record) => recordCard(record, data, options)), items.length > count && showMore(actions)];
}

function doubtHeading({ overview: { doubts, role }, records, query }) {
  const found = records.items.length;
  if (records.hasMore) {
    return heading(`The oldest ${plural(found, "payment")} in doubt`, "There are more. Decide these, or narrow the filter.");
  }
  if (isFiltered(query)) {
    return heading(`${plural(found, "payment")} ${found === 1 ? "matches" : "match"}`, doubts && `Of ${number(doubts.count)} in doubt.`);
  }
  if (!found) return heading("Nothing is in doubt", "Every payment is settled or still running.");
  return heading(
    `${plural(found, "payment")} in doubt`,
    role === "decide" ? "Look each one up at the backend, then say what happened." : "You may look, but not decide.",
    doubts?.count > 0 && ` The longest wait is ${roughly(doubts.oldest_seconds)}.`,
  );
}

/** The commonest causes of the listed doubts. Each links to the list of just those. */
function causesPanel({ records, query }) {
  const counts = new Map();
  for (const { doubt_reason: cause } of records.items) counts.set(cause, (counts.get(cause) ?? 0) + 1);
  const rows = [...counts].sort(([, a], [, b]) => b - a).slice(0, CAUSES_SHOWN).map(([cause, count]) =>
    h("li", h("a", { href: filterLink("#/", { ...query, cause }) }, untrusted(sentence(cause))), h("span.figure", number(count))),
  );
  return h("section.card", { id: "causes" }, h("h2", "By cause"), h("ul.chart", rows));
}

const doubt = {
  title: "In doubt",
  async load({ query }) {
    const [records, audit, { rules }, history] = await Promise.all([
      list("records", "records", doubtParameters(query), MAX_RECORDS),
      list("audit", "entries", {}, RECENT_DECISIONS),
      call("rules"),
      call("losses"),
    ]);
    return { records, audit, rules, history };
  },
  render(data) {
    const { overview, query, records, audit } = data;
    const hasAny = records.items.length > 0;
    const nothing = isFiltered(query)
      ? empty("No doubt matches", "Only whole values match. To find a payment that has been settled, use the search box.")
      : empty("Nobody is waiting for you", "A payment appears here if its response is lost.");
    return [
      doubtHeading(data),
      lossBanner(data),
      alarms(overview),
      (hasAny || isFiltered(query)) && doubtFilter(data),
      h("div.columns",
        h("section.stack", { "aria-label": "Payments in doubt" },
          hasAny && overview.role === "decide" && selectionBar(data),
          hasAny ? cards(data, { isListed: true }) : nothing,
        ),
        h("aside.stack",
          hasAny && causesPanel(data),
          outcomesPanel(overview),
          overview.shadow.length > 0 && shadowPanel(overview),
          audit.items.length > 0 && h("section.card", h("h2", "Latest decisions"), auditList(audit.items)),
        ),
      ),
    ];
  },
};

/** The text may be a key, an attempt's id, a remembered value, or `name:value`. */
function readingsOf(key) {
  const text = key.trim();
  return [
    { key },
    { remembered: `*:${text}` },
    /^[\w-]+:./.test(text) && { remembered: text },
    UUID.test(text) && { attempt: text },
  ].filter(Boolean);
}

const distinct = (items, identify) => [...new Map(items.map((item) => [identify(item), item])).values()];

/** Those on the records, however they were found, and those on the key, whose record may be gone. Newest first. */
async function decisionsOn(key, records) {
  const filters = [{ key }, ...records.filter((record) => record.key !== key).map(({ id }) => ({ record: id }))];
  const found = await Promise.all(filters.map((filter) => list("audit", "entries", filter, MAX_RECORDS)));
  const entries = distinct(found.flatMap((each) => each.items), JSON.stringify);
  return entries.sort((a, b) => Date.parse(b.at) - Date.parse(a.at));
}

const search = {
  title: "Search",
  async load({ query: { key }, count }) {
    if (!key?.trim()) return {};
    const [{ rules }, ...found] = await Promise.all([
      call("rules"),
      ...readingsOf(key).map((filter) => list("records", "records", filter, MAX_RECORDS)),
    ]);
    const items = distinct(found.flatMap((each) => each.items), (record) => record.id);
    const records = { items, hasMore: found.some((each) => each.hasMore) };
    return { records, rules, audit: { items: await decisionsOn(key, items.slice(0, count)) } };
  },
  render(data) {
    const { query: { key }, records, audit, overview } = data;
    if (!records) return heading("Search", "Type a whole key, remembered value or attempt into the box above.");
    const found = records.items.length;
    const erasable = overview.role === "decide" ? records.items.filter(canErase) : [];
    return [
      heading(
        found ? `${number(found)}${records.hasMore ? "+" : ""} record${found > 1 ? "s" : ""} found` : "No record found",
        "For ", value(key), found > 1 && ". Each caller and each key has a record of its own.",
      ),
      h("div.columns",
        h("section.stack", { "aria-label": "Records" },
          erasable.length > 1 && h("div.buttons",
            h("button", { id: "erase-many", onclick: () => decideMany("erase", erasable, data) }, `Erase ${plural(erasable.length, "response")}…`),
          ),
          found ? cards(data) : empty(
            "This does not prove that nobody was charged",
            "The request may never have arrived, or the backend may have refused it. But a paid record also " +
            "vanishes when it expires, so ask the backend. Only whole keys and values match.",
          ),
        ),
        h("aside.stack",
          h("section.card",
            h("h2", "Decisions"),
            audit.items.length ? auditList(audit.items) : h("p.hint", "None, by an operator or a probe."),
          ),
        ),
      ),
    ];
  },
};

const audit = {
  title: "Audit trail",
  async load({ query, count }) {
    const [audit, { rules }] = await Promise.all([list("audit", "entries", auditParameters(query), count), call("rules")]);
    return { audit, rules };
  },
  render(data) {
    const { query, audit, actions } = data;
    const nothing = isFiltered(query)
      ? empty("No entry matches", "Only whole names match.")
      : empty("No decisions yet", "Each decision will be listed here, with its reason.");
    return [
      heading("Audit trail", "What operators and probes decided, newest first."),
      auditFilter(data),
      h("div.stack",
        audit.items.length ? h("div.card.wide", auditList(audit.items, { isFullPage: true })) : nothing,
        audit.hasMore && showMore(actions),
      ),
    ];
  },
};

const traffic = {
  title: "Traffic",
  load: async () => ({}),
  render: ({ overview }) => [
    heading("Traffic", "Counted by this proxy since it started. Other proxies count their own."),
    alarms(overview),
    h("div.halves",
      outcomesPanel(overview, { explained: true }),
      h("div.stack", shadowPanel(overview), unguardedPanel(overview)),
    ),
  ],
};

const rules = {
  title: "Rules",
  load: () => call("rules"),
  render: ({ rules }) => [
    heading("Rules in force", "The first route that matches a request guards it.", !rules.some((rule) => rule.is_fallback) && " Anything else streams through."),
    h("div.halves", rules.map(ruleCard)),
  ],
};

export const PAGES = { "/": doubt, "/search": search, "/audit": audit, "/traffic": traffic, "/rules": rules };
