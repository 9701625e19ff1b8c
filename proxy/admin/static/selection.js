// Selecting doubts, to decide them together. `selected` maps each selected record's id to the record.

import { decideMany } from "./decide.js";
import { byId, h } from "./dom.js";
import { number } from "./words.js";

// The records of the latest load. A refresh that changes nothing visible keeps the old elements and
// their handlers, so a handler must not hold on to the list that it was made with.
let counted = [];

export function selectBox(record, { selected }) {
  function onchange(event) {
    if (event.target.checked) selected.set(record.id, record);
    else selected.delete(record.id);
    showSelection(selected);
  }
  return h("input.select", {
    type: "checkbox", id: `select-${record.id}`, "aria-label": `Select ${record.key}`, checked: selected.has(record.id), onchange,
  });
}

export function selectionBar(data) {
  const { records, selected } = data;
  counted = records.items;
  const needsSome = (id, label, onclick) => h("button.needs-some", { id, disabled: selected.size === 0, onclick }, label);

  // It takes the records that the page has counted. Asking the API again could add some that nobody has seen.
  function selectAll() {
    for (const record of counted) selected.set(record.id, record);
    showSelection(selected);
  }

  function selectNone() {
    selected.clear();
    showSelection(selected);
    byId("select-all").focus();
  }

  return h("div.card.selection",
    h("span", { id: "selected", "aria-live": "polite" }, `${number(selected.size)} selected`),
    h("button", { id: "select-all", onclick: selectAll }, `Select all ${number(records.items.length)}`),
    needsSome("select-none", "None", selectNone),
    needsSome("complete-many", "Complete…", () => decideMany("complete", [...selected.values()], data)),
    needsSome("release-many", "Release…", () => decideMany("release", [...selected.values()], data)),
  );
}

/** While the filter is edited and not applied, the list is not what the form says, so nothing can be decided together. */
export function showSelection(selected) {
  if (!byId("selected")) return;
  const isEdited = Boolean(document.querySelector("form[data-edited]"));
  byId("selected").textContent = isEdited ? "Apply the filter first" : `${number(selected.size)} selected`;
  byId("select-all").disabled = isEdited;
  for (const button of document.querySelectorAll(".needs-some")) button.disabled = isEdited || selected.size === 0;
  for (const box of document.querySelectorAll(".select")) {
    box.checked = box.defaultChecked = selected.has(box.id.replace("select-", ""));
  }
}
