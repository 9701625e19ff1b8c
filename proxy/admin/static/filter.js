// The forms that narrow the list of doubts and the audit trail. A filter lives in the page's address.

import { ApiError } from "./api.js";
import { field, h } from "./dom.js";
import { showSelection } from "./selection.js";

const TIME = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(:\d\d)?)?(?:Z| UTC)?$/i;
const TIME_ADVICE = "Write a time in UTC, as in 2026-03-01 07:12 or 2026-03-01 07:12:30";
const AUDITED_ACTIONS = ["release", "complete", "reopen", "erase", "late_success", "history_loss", "resume"];

export const isFiltered = (query) =>
  ["route", "cause", "value", "actor", "action", "since", "until"].some((name) => query[name]);

/**
 * The first or last instant of the day, minute or second that was typed, so that "from 07:12 until
 * 07:12" is that whole minute. Returns "" for no text, and null for text that is not a time.
 */
function instant(text, isEnd) {
  if (!text?.trim()) return "";
  const [, day, minute = isEnd ? "23:59" : "00:00", second = isEnd ? ":59" : ":00"] = text.trim().match(TIME) ?? [];
  const written = `${day}T${minute}${second}`;
  // JavaScript reads 31 February as a day in March, so the result is compared with what was written.
  if (!new Date(`${written}Z`).toJSON()?.startsWith(written)) return null;
  return `${written}${isEnd ? ".999999" : ""}Z`;
}

function timeSpan(query) {
  const span = { since: instant(query.since, false), until: instant(query.until, true) };
  const invalid = Object.keys(span).find((name) => span[name] === null);
  if (invalid) throw new ApiError(400, `“${query[invalid]}” is not a time. ${TIME_ADVICE}`);
  return span;
}

/** The API's parameters for the fields in the address. */
export function doubtParameters(query) {
  const { route = "", cause = "", name, value } = query;
  const remembered = value?.trim() ? `${name || "*"}:${value}` : "";
  return { state: "in_doubt", route, cause, remembered, ...timeSpan(query) };
}

export function auditParameters(query) {
  const { route = "", actor = "", action = "" } = query;
  return { route, actor: actor.trim(), action, ...timeSpan(query) };
}

export function doubtFilter({ query, rules, records, selected }) {
  const routes = [...rules.map((rule) => rule.name), ...records.items.map((record) => record.route)];
  return filterForm("#/", query, () => showSelection(selected), [
    field("Route", choice(query, "route", "All routes", routes)),
    field("Cause", choice(query, "cause", "Any cause", records.items.map((record) => record.doubt_reason))),
    field("Remembered", choice(query, "name", "Any name", rules.flatMap((rule) => Object.keys(rule.remember)))),
    field("Value", textInput(query, "value")),
    field("Received from (UTC)", timeInput(query, "since")),
    field("Until (UTC)", timeInput(query, "until")),
  ]);
}

export function auditFilter({ query, rules }) {
  return filterForm("#/audit", query, () => {}, [
    field("Route", choice(query, "route", "All routes", rules.map((rule) => rule.name))),
    field("Action", choice(query, "action", "Any action", AUDITED_ACTIONS)),
    field("Who", textInput(query, "actor")),
    field("From (UTC)", timeInput(query, "since")),
    field("Until (UTC)", timeInput(query, "until")),
  ]);
}

export const filterLink = (path, query) =>
  `${path}?${new URLSearchParams(Object.entries(query).filter(([, text]) => text))}`;

/** `onEdit` is called whenever the form starts or stops differing from the filter in force. */
function filterForm(path, query, onEdit, fields) {
  const form = h("form.filter", { "aria-label": "Filter", onsubmit: submit, oninput: noteEdits },
    fields,
    h("div.buttons", h("button", { id: "filter" }, "Filter"), isFiltered(query) && h("a", { href: path }, "Clear")),
  );
  const typed = () => filterLink(path, Object.fromEntries(new FormData(form)));
  const applied = typed();
  // On a phone the form would push every payment off the first screen, so it starts folded.
  const isOpen = document.querySelector("details.filters")?.open ?? matchMedia("(min-width: 46.01rem)").matches;
  return h("details.card.filters", { open: isOpen }, h("summary", isFiltered(query) ? "Filters (in use)" : "Filters"), form);

  function noteEdits() {
    form.toggleAttribute("data-edited", typed() !== applied);
    onEdit();
  }

  function submit(event) {
    event.preventDefault();
    location.hash = typed();
  }
}

function choice(query, name, anyLabel, options) {
  const distinct = [...new Set([...options, query[name]])].filter(Boolean);
  return h("select", { name, id: `filter-${name}` },
    h("option", { value: "" }, anyLabel),
    distinct.map((each) => h("option", { value: each, selected: each === query[name] }, each)),
  );
}

function textInput(query, name, attributes = {}) {
  return h("input", { name, id: `filter-${name}`, value: query[name] ?? "", autocomplete: "off", ...attributes });
}

/** This is plain text, because a datetime-local input cannot tell 07:12 from 07:12:00. */
function timeInput(query, name) {
  const oninput = ({ target }) => target.setCustomValidity(instant(target.value, false) === null ? TIME_ADVICE : "");
  return textInput(query, name, { class: "time", placeholder: "YYYY-MM-DD hh:mm:ss", oninput });
}
