// Banners for commits that the database has lost, and the button that ends the pause after such a loss.

import { call } from "./api.js";
import { askToConfirm } from "./dialog.js";
import { h } from "./dom.js";
import { notify } from "./notices.js";
import { time } from "./words.js";

const RESUME = {
  effect: "New keys reach the backend again, at every proxy.",
  risk: "The proxy knows nothing of the payments in the span that is not covered. A retry of one of them is charged again.",
  example: "Checked 14:02 to 14:05 against the ledger",
};

export function lossBanner({ history: { paused, losses }, overview, actions }) {
  if (losses.length === 0) return null;
  return h("section.banner.stack", { id: "losses", "aria-label": "Lost commits" },
    paused && h("p", h("strong", "Payments are paused."), " New keys get 503 until an operator resumes them."),
    summaries(losses),
    h("div.buttons",
      paused && overview.role === "decide" && h("button", { id: "resume", onclick: () => resume(losses, actions) }, "Resume payments…"),
      h("a", { href: "#/?cause=put+it+back" }, "Doubts that were put back"),
    ),
  );
}

const summaries = (losses) => losses.map((loss) => h("p", time(loss.noticed_at), ": ", loss.summary));

function resume(losses, actions) {
  askToConfirm({
    decision: RESUME,
    actions,
    title: "Resume payments?",
    subject: h("div.subject", summaries(losses.filter((loss) => loss.stops_payments))),
    confirmText: "Resume payments",
    name: () => "resuming payments",
    async send(form) {
      const resumed = await call("resume", { reason: form.get("reason") });
      return () => {
        notify("good", resumed.losses.length ? "New keys are accepted again." : "Somebody had already resumed payments.");
        actions.reload();
      };
    },
  });
}
