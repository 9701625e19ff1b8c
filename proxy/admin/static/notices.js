// Notices of how a decision ended. They float above the page, so that nothing moves when one appears.

import { byId, h } from "./dom.js";

const SUCCESS_NOTICE_MS = 15_000;

/** A success goes away by itself, and any other notice stays until it is dismissed. Returns the notice. */
export function notify(tone, ...message) {
  clearSuccessNotices();
  const dismiss = h("button.quiet", { onclick: () => notice.remove() }, "Dismiss");
  const notice = h(`div.banner.${tone}`, h("p", message), dismiss);
  byId("notices").append(notice);
  if (tone === "good") setTimeout(() => notice.remove(), SUCCESS_NOTICE_MS);
  return notice;
}

export function clearSuccessNotices() {
  for (const notice of byId("notices").querySelectorAll(".good")) notice.remove();
}
