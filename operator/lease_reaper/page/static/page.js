// Refreshes the page in place, and adds a few conveniences. Every view also works without it.
"use strict";

const root = document.documentElement;
const byId = (id) => document.getElementById(id);
const REFRESH_MS = 3000;
const REQUEST_TIMEOUT_MS = 30000;
let renderedAt = Date.now();
let isPaused = false;

// Changes `node` until it is like `fresh`. Nodes that stay are not replaced, so the browser keeps
// the focus and the selection, and open rows stay open.
function patch(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (node.matches("form") && node.contains(document.activeElement)) return;
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  const wantedIds = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...node.children]) if (child.id && !wantedIds.has(child.id)) child.remove();
  const kept = new Map([...node.children].map((child) => [child.id, child]));
  let next = node.firstChild;
  for (const wanted of [...fresh.childNodes]) {
    const isAlike = next && !next.id && next.nodeName === wanted.nodeName;
    const old = wanted.id ? kept.get(wanted.id) : isAlike ? next : null;
    if (old && old === next) next = next.nextSibling;
    else node.insertBefore(old ?? wanted, next);
    if (old) patch(old, wanted);
  }
  while (next) {
    const extra = next;
    next = next.nextSibling;
    extra.remove();
  }
}

// The row that the reader is at: the one with the focus, or else the first that is on the screen.
function readersRow() {
  const rows = "#content :is(details, tr, li)[id]";
  return [document.activeElement.closest(rows), ...document.querySelectorAll(rows)].find((row) => {
    const box = row?.getBoundingClientRect();
    return box && box.bottom > 0 && box.top < innerHeight;
  });
}

function show(fresh) {
  const focused = document.activeElement;
  const row = scrollY > 0 ? readersRow() : null;
  const top = row?.getBoundingClientRect().top;
  patch(byId("content"), fresh.getElementById("content"));
  patch(byId("freshness"), fresh.getElementById("freshness"));
  patch(byId("views"), fresh.getElementById("views"));
  document.title = fresh.title;
  // A row that has moved has lost the focus.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  if (row?.isConnected) scrollBy(0, row.getBoundingClientRect().top - top);
  renderedAt = Date.now();
}

async function refresh() {
  if (!isPaused && !document.hidden) {
    let fresh = null;
    try {
      const reply = await fetch(location.href, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
      fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    } catch {
      // The banner says so.
    }
    const isLost = !fresh?.getElementById("content");
    if (!isLost && !isPaused) show(fresh);
    byId("lost").hidden = !isLost;
    root.classList.toggle("is-lost", isLost);
  }
  setTimeout(refresh, REFRESH_MS);
}

// The same units as `duration` in model/text.py.
function duration(seconds) {
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["m", 60]]) {
    if (seconds >= 2 * length) return Math.floor(seconds / length) + unit;
  }
  return Math.round(Math.max(seconds, 0)) + "s";
}

function showAges() {
  const passed = (Date.now() - renderedAt) / 1000;
  for (const each of document.querySelectorAll("[data-age]")) {
    each.textContent = duration(Number(each.dataset.age) + passed);
  }
}

// Opens the row that the address points at.
function openTarget() {
  const target = byId(location.hash.slice(1));
  if (target?.matches("details")) target.open = true;
}

async function copy(button) {
  const command = button.parentElement.querySelector("code");
  getSelection().selectAllChildren(command);
  await navigator.clipboard.writeText(command.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  if (target.matches("#pause")) {
    isPaused = !isPaused;
    target.textContent = isPaused ? "Resume" : "Pause";
  }
});

// Keep empty fields out of the address.
document.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

// A choice with the mouse applies at once. With the keyboard, each arrow key would load a page.
let usesPointer = false;
document.addEventListener("pointerdown", () => (usesPointer = true));
document.addEventListener("keydown", () => (usesPointer = false));
document.addEventListener("change", ({ target }) => {
  if (usesPointer && target.matches("select")) target.form.requestSubmit();
});

// A file has one row of tabs for all its views, so the server cannot mark the current one.
function markCurrentView() {
  const shown = [...document.querySelectorAll(".view")].find((each) => each.offsetParent);
  for (const tab of byId("views").children) {
    if (tab.id === `to-${shown.dataset.view}`) tab.setAttribute("aria-current", "page");
    else tab.removeAttribute("aria-current");
  }
  document.title = `${shown.querySelector("h1").textContent} \u00b7 Ray GPUs`;
}

addEventListener("hashchange", openTarget);
openTarget();
root.classList.add("has-script");
if (root.matches(".is-file")) {
  addEventListener("hashchange", markCurrentView);
  addEventListener("load", markCurrentView);
} else {
  setTimeout(refresh, REFRESH_MS);
  setInterval(showAges, 1000);
}
