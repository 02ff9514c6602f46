// Hash routing between the views, the camera selector and status polling.

import { renderAlerts } from "./alerts.js";
import { getCamera, refreshStatus, selectCamera, startPolling, store } from "./api.js";
import { renderCheck } from "./check.js";
import { createElement, renderOnChange, setChildren } from "./dom.js";
import { renderDraw } from "./draw.js";
import { renderHistory } from "./history.js";
import { renderSetup } from "./setup.js";
import { renderWatch } from "./watch.js";

const VIEWS = new Map([
  ["setup", renderSetup],
  ["draw", renderDraw],
  ["watch", renderWatch],
  ["history", renderHistory],
  ["check", renderCheck],
  ["alerts", renderAlerts],
]);
const GLOBAL_VIEWS = ["setup", "alerts"]; // These show all cameras.
const main = document.querySelector("main");
const cameraSelect = document.getElementById("camera");
let viewController = new AbortController();
let viewKey;

function getViewName() {
  if (!getCamera()) return "setup";
  return VIEWS.has(location.hash.slice(1)) ? location.hash.slice(1) : "watch";
}

function updatePage() {
  if (!store.status) return;
  const viewName = getViewName();
  if (location.hash !== `#${viewName}`) history.replaceState(null, "", `#${viewName}`);
  const names = store.status.cameras.map((camera) => camera.name);
  renderOnChange(cameraSelect, names, () => names.map((name) => createElement("option", { value: name }, name)));
  cameraSelect.value = getCamera()?.name;
  cameraSelect.hidden = GLOBAL_VIEWS.includes(viewName);
  const key = JSON.stringify([viewName, cameraSelect.hidden || cameraSelect.value]);
  if (key === viewKey) return;
  viewKey = key;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${viewName}` ? "page" : null;
    link.hidden = !names.length && link.hash !== "#setup";
  }
  viewController.abort();
  viewController = new AbortController();
  setChildren(main, VIEWS.get(viewName)(viewController.signal));
  document.title = `${main.querySelector("h1").textContent} · adaptdet`;
}

async function pollStatus() {
  const banner = document.getElementById("offline");
  try {
    await refreshStatus();
    banner.hidden = true;
  } catch {
    banner.hidden = false;
  }
}

store.events.addEventListener("status", updatePage);
window.addEventListener("hashchange", () => {
  updatePage();
  main.querySelector("h1")?.focus();
  window.scrollTo(0, 0);
});
cameraSelect.addEventListener("change", () => {
  selectCamera(cameraSelect.value);
  updatePage();
});
startPolling(pollStatus, 1000);
