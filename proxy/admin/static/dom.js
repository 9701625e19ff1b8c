// Building the page. Strings only ever become text nodes, never markup.

// Characters that hide, or that reorder their neighbours.
const UNSEEN = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}])/u;

/** h("p.hint", {title: "…"}, "text", node, [more]). Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false) element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const byId = (id) => document.getElementById(id);

/** Text that came from a caller or a backend, with its invisible characters spelled out. */
export function untrusted(text, selector = "bdi") {
  const pieces = text.split(UNSEEN).map((piece, index) =>
    index % 2 === 0 || piece === "\n"
      ? piece
      : h("span.unseen", `U+${piece.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`),
  );
  return h(`${selector}.untrusted`, pieces);
}

/** A value that people copy into other systems. One click selects all of it. */
export const value = (text) => untrusted(text, "code.value");

/** A description list, from [term, ...description] rows. */
export function facts(rows) {
  return h("dl", rows.filter(Boolean).map(([term, ...rest]) => [h("dt", term), h("dd", rest)]));
}

export function empty(title, ...explanation) {
  return h("div.card.empty", h("h2", title), h("p", explanation));
}

export function heading(title, ...explanation) {
  return h("div.heading", h("h1", title), h("p", explanation));
}

export const field = (label, control) => h("label", h("span", label), control);

export const searchLink = (key) => `#/search?${new URLSearchParams({ key })}`;
