// The dialog that explains a decision and asks for its reason. The result is shown even if it is closed early.

import { token } from "./api.js";
import { field, untrusted, h } from "./dom.js";
import { clearSuccessNotices, notify } from "./notices.js";
import { time } from "./words.js";

const PAST = { release: "released", complete: "completed", reopen: "reopened", erase: "erased" };
const UNSURE = " The decision may have been recorded: see the audit trail. Repeating it is safe.";

let sending = 0;
addEventListener("beforeunload", (event) => sending && event.preventDefault());

export function showDialog(content, onclose) {
  const dialog = h("dialog", { "aria-labelledby": content.querySelector("h2").id }, content);
  dialog.addEventListener("close", () => {
    dialog.remove();
    onclose();
  });
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** The API's own text for a refused credential is meant for programmers. */
export function inPlainWords({ message, detail = message, status }) {
  if (status !== 401) return detail;
  return token.get()
    ? "Your token is no longer accepted, so nothing was decided. Copy what you typed, cancel, and sign in again."
    : "Your sign-on has ended, so nothing was decided. Sign in again in another tab, and then try again here.";
}

/** Takes an ApiError, or one result of a bulk decision. */
export function explainRefusal(refusal) {
  const { status, decided } = refusal;
  if (!decided) return untrusted(inPlainWords(refusal) + (status === 0 ? UNSURE : ""));
  return [untrusted(decided.actor), ` had already ${PAST[decided.action]} it, at `, time(decided.at), ": “", untrusted(decided.reason), "”"];
}

/**
 * `send(form)` decides, and returns a function that shows the result once the dialog has gone.
 * `name()` says what is being decided, for notices. Returns the button that confirms.
 */
export function askToConfirm({ decision, title, subject, fields, confirmText, name, send, actions }) {
  clearSuccessNotices();
  let isSending = false;
  let isStale = false;
  let hasTyped = false;
  let stillSending = null;
  const error = h("p.error", { role: "alert" });
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const confirm = h(decision.verb === "Complete" ? "button.primary" : "button.danger", confirmText);
  const form = h("form", { onsubmit: submit, oninput: () => (hasTyped = true) },
    h("h2", { id: "question" }, title),
    subject,
    h("div", { id: "consequence" }, h("p", decision.effect), h("p.risk", decision.risk)),
    fields,
    // This is a text area, so that pressing Enter in it never sends the decision.
    field("Reason, for the audit trail",
      h("textarea", { name: "reason", rows: 2, maxlength: 2000, required: true, placeholder: `For example: ${decision.example}` })),
    h("div.buttons", error, cancel, confirm), // These stay in view while the rest scrolls.
  );
  const dialog = showDialog(form, () => {
    if (isSending) stillSending = notify("info", "The decision on ", name(), " was sent, and cannot be cancelled. Its result will appear here.");
    else if (isStale) actions.reload();
  });
  dialog.setAttribute("aria-describedby", "consequence");
  // A browser lets a page refuse the dialog's cancel event only once in a row, so the key is caught.
  dialog.addEventListener("keydown", (event) => event.key === "Escape" && keepTypedText(event));
  dialog.addEventListener("cancel", keepTypedText);
  return confirm;

  function keepTypedText(event) {
    const isFinished = isSending || (isStale && confirm.disabled);
    if (!hasTyped || isFinished) return;
    event.preventDefault();
    error.replaceChildren("What you typed is kept. To throw it away, press Cancel.");
  }

  function setSending(value) {
    isSending = confirm.disabled = value;
    sending += value ? 1 : -1;
    cancel.textContent = value ? "Close; it is being sent" : "Cancel";
    stillSending?.remove();
  }

  async function submit(event) {
    event.preventDefault();
    error.replaceChildren();
    setSending(true);
    cancel.focus();
    try {
      const showResult = await send(new FormData(form));
      setSending(false);
      dialog.close();
      showResult();
    } catch (failure) {
      setSending(false);
      if (dialog.open) return showRefusal(failure);
      notify("bad", "The decision on ", name(), failure.status === 0 ? " got no response. " : " failed. ", explainRefusal(failure));
      actions.reload();
    }
  }

  function showRefusal(failure) {
    error.replaceChildren(h("span", explainRefusal(failure)));
    isStale = [0, 401, 404, 409].includes(failure.status);
    confirm.disabled = failure.code === "not_found" || failure.code === "wrong_state";
    if (confirm.disabled) cancel.textContent = "Close";
    else (form.elements[failure.message.split(":")[0]] ?? confirm).focus();
  }
}
