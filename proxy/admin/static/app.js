// Signs the operator in, shows the page that the address names, and refreshes it.

import { ApiError, call, token } from "./api.js";
import { byId, empty, untrusted, h, heading, searchLink } from "./dom.js";
import { clearSuccessNotices } from "./notices.js";
import { PAGES } from "./pages.js";
import { isInUse, items, notePosition, returnTo } from "./position.js";
import { sentence, setClock } from "./words.js";

const REFRESH_MS = 10_000;
const PAGE_SIZE = 25;
const VISITS_KEPT = 20;
// A page of 1,000 records or more is costly for the proxy to list, so it refreshes less often.
const REST_PER_RECORD_MS = 10;

const visits = new Map(); // Each page's state by its address, so that Back finds it as it was left.
let visit = null; // null while signed out
let latestLoad = 0; // The response to any earlier load is ignored.
let loadsOpen = 0;
let shownAt = null; // The time at which the page's data was read.
let isSigningIn = false; // A token has been typed, and the API has not yet accepted it.

/** What a page may ask of the console. */
const actions = {
  async showMore() {
    const shown = items().length;
    visit.count += PAGE_SIZE;
    await load();
    items()[shown]?.focus({ preventScroll: true });
  },
  reload: () => visit && load(),
};

async function load({ isAutomatic = false } = {}) {
  const thisLoad = ++latestLoad;
  const { page, query, count, selected } = visit;
  const isPaused = () => isAutomatic && shownAt && (isInUse() || Date.now() < visit.restUntil);
  loadsOpen += 1;
  try {
    const overview = await call("overview");
    if (thisLoad !== latestLoad) return;
    setClock(overview.now);
    showFrame(overview, page);
    if (isAutomatic && visit.isInvalid) return;
    const data = isPaused() ? null : await page.load({ query, count });
    if (thisLoad !== latestLoad) return;
    if (!data || isPaused()) return byId("freshness").replaceChildren(`Paused at ${shownAt}`);
    const records = data.records?.items ?? [];
    keepOnlyListed(selected, records);
    visit.restUntil = Date.now() + records.length * REST_PER_RECORD_MS - REFRESH_MS;
    const position = shownAt ? notePosition() : visit.position;
    shownAt = `${overview.now.slice(11, 19)} UTC`;
    byId("freshness").replaceChildren(`Updated ${shownAt}`);
    replacePage(page.render({ overview, query, count, selected, actions, ...data }));
    if (position) returnTo(position);
  } catch (error) {
    if (thisLoad !== latestLoad) return;
    if (error.status === 401 && document.querySelector("dialog[open]")) return; // Keep what was typed.
    if (error.status === 401 || isSigningIn) showSignIn(error);
    else if (error.status === 400) showInvalidAddress(error);
    else showError(error);
  } finally {
    loadsOpen -= 1;
  }
}

/** A record that has left the list can no longer be seen, so it must not stay selected. */
function keepOnlyListed(selected, records) {
  const listed = new Set(records.map((record) => record.id));
  for (const id of selected.keys()) {
    if (!listed.has(id)) selected.delete(id);
  }
}

function replacePage(content) {
  const page = byId("page");
  page.removeAttribute("aria-busy");
  const fresh = h("div", content);
  // An unchanged page is left alone, so that a screen reader does not start over.
  if (!fresh.isEqualNode(page.firstChild)) page.replaceChildren(fresh);
}

const staleness = () => (shownAt ? ` What you see is from ${shownAt}.` : "");

function showFrame({ operator, role, doubts }, page) {
  isSigningIn = false;
  byId("console").hidden = false;
  byId("operator").title = operator;
  byId("operator").replaceChildren(untrusted(operator), role === "read" ? " (read only)" : "");
  byId("doubt-count").textContent = doubts ? doubts.count || "" : "?";
  byId("page-error").textContent = doubts ? "" : `The database is unavailable. Guarded requests are refused until it is back.${staleness()}`;
  document.title = `${doubts?.count ? `(${doubts.count}) ` : ""}${page.title} · idempotency-proxy`;
}

function showError(error) {
  byId("console").hidden = false;
  const signOn = error.status === 0 && !token.get() ? " If your sign-on has ended, reload the page." : "";
  byId("page-error").textContent = `${error.message}${staleness()}${signOn}`;
  byId("doubt-count").textContent = "?";
  document.title = "(?) idempotency-proxy";
  if (shownAt) return;
  replacePage(empty("This page could not be loaded", "The console tries again every few seconds."));
}

/** Asking again would get the same error, so this page is not refreshed. */
function showInvalidAddress(error) {
  visit.isInvalid = true;
  const withoutFilter = h("a", { href: location.hash.split("?")[0] }, "Show the page without a filter");
  replacePage([heading("This address cannot be used", untrusted(sentence(error.message))), withoutFilter]);
}

/** With no token, single sign-on is tried. The sign-in form appears only if the API refuses. */
function navigate() {
  if (visit && shownAt) visit.position = notePosition();
  const address = location.hash.slice(1) || "/";
  const [path, search] = address.split(/\?(.*)/);
  const name = Object.hasOwn(PAGES, path) ? path : "/";
  const query = Object.fromEntries(new URLSearchParams(search));
  visit = visits.get(address) ?? { page: PAGES[name], query, count: PAGE_SIZE, selected: new Map() };
  visits.delete(address);
  visits.set(address, visit);
  if (visits.size > VISITS_KEPT) visits.delete(visits.keys().next().value);

  byId("sign-in-page").hidden = true;
  byId("sign-out").hidden = !token.get();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  byId("search-key").value = query.key ?? "";
  const hadFocus = byId("page").contains(document.activeElement);
  clearPage();
  byId("page").append(h("p.loading", "Loading…"));
  byId("page").setAttribute("aria-busy", "true");
  if (hadFocus) byId("page").focus({ preventScroll: true });
  load();
}

function clearPage() {
  shownAt = null;
  document.querySelector("dialog")?.close();
  clearSuccessNotices();
  for (const id of ["page", "page-error", "freshness"]) byId(id).replaceChildren();
}

function showSignIn(refusal) {
  const needsSignOn = refusal?.message.startsWith("admin.jwt:");
  const message = needsSignOn
    ? `Sign in through your single sign-on, and reload this page. (${refusal.message})`
    : whySignInIsNeeded(refusal);
  isSigningIn = false;
  latestLoad += 1;
  visit = null;
  visits.clear();
  token.forget();
  clearPage();
  for (const id of ["notices", "operator", "doubt-count"]) byId(id).replaceChildren();
  byId("operator").title = "";
  document.title = "idempotency-proxy";
  byId("console").hidden = true;
  byId("sign-in-page").hidden = false;
  byId("by-token").hidden = Boolean(needsSignOn);
  byId("sign-in-error").textContent = message;
  byId("token").focus();
}

function whySignInIsNeeded(refusal) {
  if (!refusal || !token.get()) return "";
  if (refusal.status !== 401) return "The proxy does not answer, so your token could not be checked. Try again in a moment.";
  return isSigningIn ? "That token is not accepted." : "Your token is no longer accepted. Sign in again.";
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = byId("token").value.trim();
  byId("token").value = "";
  token.set(typed);
  isSigningIn = true;
  // fetch() would throw on other characters, which would look like an outage.
  if (/^[ -~]+$/.test(typed)) navigate();
  else showSignIn(new ApiError(401, "The token is not ASCII."));
});

byId("sign-out").addEventListener("click", () => showSignIn(null));
byId("refresh").addEventListener("click", actions.reload);

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  const target = searchLink(byId("search-key").value);
  if (location.hash === target) navigate();
  else location.hash = target;
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input:not([type=checkbox]), textarea, select, dialog")) return;
  event.preventDefault();
  byId("search-key").select();
  byId("search-key").focus();
});

history.scrollRestoration = "manual";
// This goes on in a hidden tab, because its title shows the number of payments in doubt.
setInterval(() => visit && !loadsOpen && load({ isAutomatic: true }), REFRESH_MS);
addEventListener("hashchange", navigate);
navigate();
