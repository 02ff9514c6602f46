// Alerts: rules, recent alerts, and where they are sent.

import { sendRequest, startPolling, store } from "./api.js";
import {
  createButton, createCard, createColumns, createElement, createField, createForm, createHeading, createListItem,
  createSelect, createText, createToggle, formatDuration, formatTime, renderOnChange, setChildren, showToast,
} from "./dom.js";

const CONDITIONS = [["occupancy", "A zone is too full"], ["after_hours", "Someone is in a zone after hours"], ["camera_away", "A camera is away"]];
const WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];

function describeRule(rule) {
  const duration = rule.seconds ? ` for ${formatDuration(rule.seconds)}` : "";
  const conditions = {
    occupancy: `More than ${rule.more_than} in ${rule.zone}${duration}`,
    after_hours: `Anyone in ${rule.zone} outside ${rule.hours}, ${rule.days.length === 7 ? "every day" : rule.days.join(", ")}`,
    camera_away: `No picture${duration}`,
  };
  return `${rule.camera} · ${conditions[rule.when]} · cool-down ${formatDuration(rule.cooldown)}`;
}

function createNumberField(label, name, value) {
  return createField(label, createElement("input", { name, type: "number", min: 0, required: true, value }));
}

function createConditionFields(condition, cameraName) {
  if (condition === "camera_away") return createNumberField("For (seconds)", "seconds", 60);
  const zones = store.status.cameras.find((camera) => camera.name === cameraName)?.zones ?? [];
  const zoneField = createField("Zone", createSelect({ name: "zone", required: true }, zones.map(({ name }) => [name, name])));
  const hint = !zones.length && createElement("p.small", {}, "This camera has no zone yet. ", createElement("a", { href: "#draw" }, "Draw one"), ".");
  if (condition === "occupancy") {
    return [zoneField, hint, createElement("div.row.fields", {}, createNumberField("More people than", "more_than", 4), createNumberField("For (seconds)", "seconds", 30))];
  }
  const createTimeField = (label, name, value) => createField(label, createElement("input", { name, type: "time", required: true, value }));
  const dayToggles = WEEKDAYS.map((day) => createToggle(day, { name: "days", value: day.toLowerCase(), checked: true }));
  return [
    zoneField,
    hint,
    createElement("div.row.fields", {}, createTimeField("Opens", "opens", "08:00"), createTimeField("Closes", "closes", "18:00")),
    createElement("fieldset.row", {}, createElement("legend", {}, "Open on"), dayToggles),
  ];
}

function readRule(values) {
  const rule = { when: values.get("when"), camera: values.get("camera"), cooldown: 60 * Number(values.get("cooldown")) };
  if (values.has("zone")) rule.zone = values.get("zone");
  if (values.has("more_than")) rule.more_than = Number(values.get("more_than"));
  if (values.has("seconds")) rule.seconds = Number(values.get("seconds"));
  if (values.has("opens")) {
    rule.hours = `${values.get("opens")}-${values.get("closes")}`;
    rule.days = values.getAll("days");
  }
  return rule;
}

function createRuleForm(onSaved) {
  const conditionFields = createElement("div.stack");
  const updateFields = () => setChildren(conditionFields, createConditionFields(conditionSelect.value, cameraSelect.value));
  const conditionSelect = createSelect({ name: "when", onchange: updateFields }, CONDITIONS);
  const cameraSelect = createSelect({ name: "camera", onchange: updateFields }, store.status.cameras.map(({ name }) => [name, name]), store.cameraName);
  const nameInput = createElement("input", { name: "name", required: true, maxlength: 60, placeholder: "Long queue" });
  updateFields();
  const fields = [
    createField("Name", nameInput),
    createField("Tell me when", conditionSelect),
    createField("Camera", cameraSelect),
    conditionFields,
    createNumberField("Then stay quiet for (minutes)", "cooldown", 10),
  ];
  return createForm(fields, "Add alert", async (values) => {
    await sendRequest("POST", "alerts", {}, { name: nameInput.value, rule: readRule(values) });
    nameInput.value = "";
    await onSaved();
  });
}

/** The server returns only the host of a saved webhook, since the rest of its URL may be secret. */
function createWebhookForm(host, onSaved) {
  const saveUrl = async (url) => {
    await sendRequest("PUT", "webhook", {}, { url });
    await onSaved();
  };
  const sendTestAlert = async () => {
    await sendRequest("POST", "webhook/test");
    showToast("The webhook accepted a test alert.");
  };
  const input = createElement("input", { required: true, spellcheck: "false", autocapitalize: "off", placeholder: "https://example.org/hook" });
  const fields = [createField("Send each alert to this address", input), host && createText(`Sending to ${host}.`, "small")];
  const otherButtons = [createButton("Send a test", sendTestAlert), createButton("Remove", () => saveUrl(null), { class: "danger" })];
  return createForm(fields, "Save", () => saveUrl(input.value.trim()), host && otherButtons);
}

function describeBroker(mqtt) {
  if (!mqtt) return "To get these counts as sensors, add “mqtt: mqtt://USER:PASSWORD@BROKER” to cameras.yaml, and start the counter again.";
  if (!mqtt.is_connected) return `The MQTT broker at ${mqtt.name} is not answering. Events wait for it.`;
  return `Events go to the MQTT broker at ${mqtt.name}. ${mqtt.has_discovery ? "Home Assistant finds the sensors by itself." : "Discovery is turned off."}`;
}

export function renderAlerts(signal) {
  const ruleList = createElement("div.stack");
  const recentList = createElement("div.stack");
  const webhookForm = createElement("div.stack");
  const brokerText = createText("");
  const webhookError = createText("", "notice warning");

  function createRuleItem(rule) {
    const deleteRule = async () => {
      await sendRequest("DELETE", "alerts", { name: rule.name });
      await loadAlerts();
    };
    return createListItem(rule.name, describeRule(rule), createButton("Delete", deleteRule, { class: "danger", "aria-label": `Delete ${rule.name}` }));
  }

  async function loadAlerts() {
    const { rules, recent, webhook, webhook_error: error, mqtt } = await sendRequest("GET", "alerts");
    const createList = (items, emptyText) => (items.length ? createElement("ul.list.scroll", {}, items) : createText(emptyText));
    const createAlertItem = (alert) => createListItem(alert.name, `${alert.time ? `${formatTime(alert.time)} · ` : ""}${alert.message}`);
    renderOnChange(ruleList, rules, () => createList(rules.map(createRuleItem), "There are no alerts yet."));
    renderOnChange(recentList, recent, () => createList(recent.map(createAlertItem), "Nothing has happened."));
    renderOnChange(webhookForm, webhook, () => createWebhookForm(webhook, loadAlerts));
    webhookError.textContent = error ?? "";
    brokerText.textContent = describeBroker(mqtt);
  }

  startPolling(loadAlerts, 2000, signal);
  return [
    createHeading("Alerts", "Hear about a long queue, a visitor at night or a camera that has stopped."),
    createColumns(
      [createCard("Your alerts", ruleList), createCard("Recently", recentList), createCard("Webhook", webhookForm, webhookError), createCard("Home Assistant", brokerText)],
      createCard("Add an alert", createRuleForm(loadAlerts))),
  ];
}
