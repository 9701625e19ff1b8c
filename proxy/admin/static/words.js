// Numbers and times as people read them.

import { h } from "./dom.js";

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

// A laptop's clock may be wrong, so ages are counted by the proxy's.
let clockOffsetMs = 0;

export function setClock(now) {
  clockOffsetMs = Date.parse(now) - Date.now();
}

export const number = (count) => count.toLocaleString("en-US");

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1).replace(/\.?$/, ".");

/** In its two largest units, as in "2 h 5 min". */
export function duration(seconds) {
  const first = UNITS.findIndex(([, size]) => seconds >= size);
  if (first < 0) return `${Math.round(seconds * 1000)} ms`;
  let left = seconds;
  const parts = UNITS.slice(first, first + 2).map(([unit, size]) => {
    const count = Math.floor(left / size);
    left -= count * size;
    return count && `${count} ${unit}`;
  });
  return parts.filter(Boolean).join(" ");
}

/** Rounded down to the minute, so that most refreshes leave the page as it is. */
export function roughly(seconds) {
  return seconds < 60 ? "under a minute" : duration(seconds - (seconds % 60));
}

const secondsSince = (moment) => (Date.now() + clockOffsetMs - Date.parse(moment)) / 1000;

export const age = (moment) => roughly(secondsSince(moment));

export const utc = (moment) => `${moment.slice(0, 10)} ${moment.slice(11, 19)} UTC`;

export function time(moment) {
  return h("time", { datetime: moment, title: `Your time: ${new Date(moment).toLocaleString()}` }, utc(moment));
}

export function ago(moment) {
  const text = secondsSince(moment) < 60 ? "just now" : `${age(moment)} ago`;
  return h("time", { datetime: moment, title: utc(moment) }, text);
}
