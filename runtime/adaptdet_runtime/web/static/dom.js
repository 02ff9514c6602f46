// Element builders and formatters. Strings always become text nodes, so a name can never be parsed as markup.

const TOAST_MILLISECONDS = 4000;
let toastTimer;

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  setChildren(element, children);
  return element;
}

/** Replace the children. Nested arrays are flattened, and null, undefined and false are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
}

/** Create an HTML element from "tag.class1.class2". An attribute named on<event> adds a listener. */
export function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return populateElement(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

export function createSvgElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function createText(text, className = "muted") {
  return createElement("p", { class: className }, text);
}

export function createCard(title, ...children) {
  return createElement("section.card", {}, title && createElement("h2", {}, title), children);
}

export function createHeading(title, subtitle) {
  return createElement("div", {}, createElement("h1", { tabindex: -1 }, title), createText(subtitle));
}

export function createRow(...children) {
  return createElement("div.row", {}, children);
}

export function createColumns(content, sidebar) {
  return createElement("div.columns", {}, [content, sidebar].map((column) => createElement("div.stack", {}, column)));
}

export function createField(label, control) {
  return createElement("label", {}, label, control);
}

export function createToggle(label, attributes) {
  return createElement("label.toggle", {}, createElement("input", { type: "checkbox", ...attributes }), label);
}

/** `options` holds [value, label] pairs. */
export function createSelect(attributes, options, selectedValue) {
  const createOption = ([value, label]) => createElement("option", { value, selected: value === selectedValue }, label);
  return createElement("select", attributes, options.map(createOption));
}

export function createListItem(title, detail, ...controls) {
  const text = createElement("div", {}, createElement("strong", {}, title), createText(detail, "small"));
  return createElement("li", {}, text, controls.length > 0 && createRow(controls));
}

/** `figures` maps each label to a number or a string. Null values are omitted. */
export function createFigures(figures) {
  const entries = Object.entries(figures).filter(([, value]) => value != null);
  const createFigure = ([label, value]) =>
    createElement("div", {}, createElement("dt", {}, label), createElement("dd", {}, value.toLocaleString()));
  return createElement("dl.figures", {}, entries.map(createFigure));
}

/** A button whose `action` may be async. Its error is shown as a toast. */
export function createButton(label, action, attributes = {}) {
  async function handleClick() {
    try {
      await action();
    } catch (error) {
      showToast(error.message);
    }
  }
  return createElement("button", { type: "button", onclick: handleClick, ...attributes }, label);
}

/** A form that calls `submit(formData, form)`, and shows its error above the buttons. */
export function createForm(fields, submitLabel, submit, ...otherButtons) {
  const errorText = createElement("p.error", { role: "alert" });
  const submitButton = createElement("button.primary", {}, submitLabel);
  const form = createElement("form", { autocomplete: "off" }, fields, errorText, createRow(submitButton, otherButtons));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    errorText.textContent = "";
    try {
      await submit(new FormData(form), form);
    } catch (error) {
      errorText.textContent = error.message;
    }
    form.ariaBusy = null;
  });
  return form;
}

function getLabel(control) {
  return control.ariaLabel ?? control.textContent;
}

/** Call `render` only if `key` has changed, so that polling does not reset the focus or the user's input. */
export function renderOnChange(element, key, render) {
  const serialisedKey = JSON.stringify(key);
  if (element.renderKey === serialisedKey) return;
  element.renderKey = serialisedKey;
  const listControls = () => [...element.querySelectorAll("a, button")];
  const focusedLabel = listControls().includes(document.activeElement) && getLabel(document.activeElement);
  setChildren(element, render());
  listControls().find((control) => getLabel(control) === focusedLabel)?.focus({ preventScroll: true });
}

export function showToast(text) {
  const toast = document.getElementById("toast");
  toast.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_MILLISECONDS);
}

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Number((seconds / 3600).toFixed(1))} h`;
  return `${Math.round(seconds / 86400)} days`;
}

/** Format an ISO timestamp in the server's time zone, in which hours and days are counted. */
export function formatTime(timestamp, options = { dateStyle: "medium", timeStyle: "short" }) {
  return new Date(`${timestamp.slice(0, 19)}Z`).toLocaleString(undefined, { ...options, timeZone: "UTC" });
}
