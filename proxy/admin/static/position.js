// Keeps the scroll position and the focus across a refresh or Back, and says when a refresh must wait.

import { byId } from "./dom.js";

export const items = () => [...document.querySelectorAll("#page [data-item]")];

const firstExisting = (ids) => ids.map(byId).find(Boolean);

export function notePosition() {
  const all = items();
  const inView = all.filter((item) => item.getBoundingClientRect().bottom > 0);
  const focused = all.findIndex((item) => item.contains(document.activeElement));
  // If the focused item has gone after the refresh, the next one gets the focus, or else the one before.
  const successors = focused < 0 ? [] : [...all.slice(focused), ...all.slice(0, focused).reverse()];
  return {
    scrollY,
    anchors: inView.map((item) => item.id),
    anchorTop: inView[0]?.getBoundingClientRect().top,
    focus: byId("page").contains(document.activeElement) ? [document.activeElement.id, ...successors.map((item) => item.id), "page"] : [],
  };
}

export function returnTo(position) {
  scrollTo(0, position.scrollY);
  const anchor = position.scrollY > 0 && firstExisting(position.anchors);
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - position.anchorTop);
  firstExisting(position.focus.filter(Boolean))?.focus({ preventScroll: true });
}

// A touch screen has no pointer that could show what its user is about to tap, so a recent touch counts.
const PAUSE_AFTER_TOUCH_MS = 5000;
let touchedAt = 0;
addEventListener("touchstart", () => (touchedAt = Date.now()), { passive: true });

/** The page must not change while someone is deciding, copying, typing or pointing at a payment. */
export function isInUse() {
  const page = byId("page");
  if (document.querySelector("dialog[open], form[data-edited]") || String(getSelection()) !== "") return true;
  if (page.querySelector("form :is(input, select):focus, article[data-item] :focus-visible")) return true;
  // After a tap, :hover stays on the element for good.
  if (matchMedia("(hover: none)").matches) return Date.now() - touchedAt < PAUSE_AFTER_TOUCH_MS;
  return Boolean(page.querySelector("article[data-item]:hover, .selection:hover"));
}
