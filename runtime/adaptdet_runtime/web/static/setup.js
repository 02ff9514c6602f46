// Set up: add and remove cameras, and adapt a camera's model.

import { selectCamera, sendChange, store, subscribeToStatus } from "./api.js";
import {
  createButton, createCard, createColumns, createElement, createField, createForm, createHeading, createRow,
  createSelect, createText, createToggle, renderOnChange, showToast,
} from "./dom.js";
import { Stage, createStateBadge } from "./stage.js";

const RECORDING_CHOICES = [[120, "2 minutes"], [600, "10 minutes"], [1800, "30 minutes"]];

function createSourceField(label) {
  const attributes = { name: "source", required: true, spellcheck: "false", autocapitalize: "off" };
  return createField(label, createElement("input", { ...attributes, placeholder: "rtsp://user:password@camera/stream" }));
}

function createCameraForm() {
  const fields = [
    createField("Name", createElement("input", { name: "name", required: true, maxlength: 60, placeholder: "Front door" })),
    createSourceField("Address or video file"),
    createText("The address is in the camera's manual or app, under RTSP. A file must be on the computer that counts.", "small"),
    createToggle("Play a file over and over, like a camera", { name: "loop" }),
  ];
  return createForm(fields, "Add camera", async (values, form) => {
    const name = values.get("name").trim();
    await sendChange("POST", "cameras", {}, { name, source: values.get("source"), loop: values.has("loop") });
    selectCamera(name);
    form.reset();
  });
}

function createAdaptationControls(camera) {
  const query = { camera: camera.name };
  if (camera.adaptation?.is_running) {
    return [createElement("progress", { "aria-label": "Adaptation" }), createRow(createButton("Cancel", () => sendChange("DELETE", "adaptation", query)))];
  }
  if (!store.status.can_adapt) {
    const steps = "To adapt it to this camera, install the full adaptdet package here. Or run “adaptdet adapt ADDRESS --record 10m --out run” on another computer, and name its model.onnx as this camera's model in cameras.yaml.";
    return createElement("details", {}, createElement("summary", {}, "How to adapt the model"), createText(steps, "small"));
  }
  const durationSelect = createSelect({ "aria-label": "How long to record" }, RECORDING_CHOICES, 600);
  const startAdaptation = () => sendChange("POST", "adaptation", query, { seconds: Number(durationSelect.value) });
  const isDisabled = !["running", "finished"].includes(camera.state);
  return createRow(
    createButton(camera.is_live ? "Record and adapt" : "Adapt to this video", startAdaptation, { disabled: isDisabled }),
    camera.is_live && durationSelect,
  );
}

function createCameraOptions(name) {
  const changeSource = async (values, form) => {
    await sendChange("PUT", "camera", { camera: name }, { source: values.get("source") });
    form.reset();
    showToast("The address was changed.");
  };
  const removeCamera = async () => {
    if (confirm(`Remove ${name}, with its lines, zones and alerts? Its past counts stay in the database.`)) {
      await sendChange("DELETE", "camera", { camera: name });
    }
  };
  const removeButton = createButton("Remove camera", removeCamera, { class: "danger" });
  const form = createForm(createSourceField("New address"), "Change address", changeSource, removeButton);
  return createElement("details", {}, createElement("summary", {}, "Change or remove"), form);
}

function createCameraCard(name, signal) {
  const stage = new Stage(signal, () => []);
  stage.showCamera(name, 1500, signal, { width: 640 });
  const summary = createElement("div.stack");
  const modelText = createElement("p.small", { role: "status" });
  const controls = createElement("div.stack");
  subscribeToStatus(() => {
    const camera = store.status.cameras.find((candidate) => candidate.name === name);
    if (!camera) return;
    const needsShapes = camera.size && !camera.lines.length && !camera.zones.length;
    renderOnChange(summary, [camera.state, camera.source, camera.size, needsShapes], () => [
      createElement("div", {},
        createRow(createElement("h2", {}, name), createStateBadge(camera)),
        createText([camera.source, camera.size?.join(" × ")].filter(Boolean).join(" · "), "small")),
      needsShapes && createRow(createElement("a.button.primary", { href: "#draw", onclick: () => selectCamera(name) }, "Draw a line to count")),
    ]);
    const modelDescription = camera.has_adapted_model
      ? "It uses a model adapted to this camera."
      : "It uses the general model. Adapting at a busy time makes the counts better.";
    modelText.textContent = camera.adaptation?.message ?? modelDescription;
    renderOnChange(controls, [camera.state, camera.adaptation?.is_running], () => createAdaptationControls(camera));
    const progress = controls.querySelector("progress");
    if (camera.adaptation?.progress == null) progress?.removeAttribute("value");
    else progress?.setAttribute("value", camera.adaptation.progress);
  }, signal);
  const details = createElement("div.stack", {}, summary, modelText, controls, createCameraOptions(name));
  return createCard(null, createElement("div.camera", {}, stage.element, details));
}

export function renderSetup(signal) {
  const cameraList = createElement("div.stack");
  let listController = new AbortController();
  signal.addEventListener("abort", () => listController.abort());
  subscribeToStatus(() => {
    const names = store.status.cameras.map((camera) => camera.name);
    renderOnChange(cameraList, names, () => {
      listController.abort();
      listController = new AbortController();
      if (names.length) return names.map((name) => createCameraCard(name, listController.signal));
      return createCard("Three steps to a count you can trust", createElement("ul.list", {}, [
        ["1. Add a camera", "Counting starts at once, and the video stays on this computer."],
        ["2. Draw a line", "Drag it across the door, or take one that is suggested from where people walk."],
        ["3. Check the counts", "Watch a few short clips, and learn how far off the counts may be."],
      ].map(([title, detail]) => createElement("li", {}, createElement("div", {}, createElement("strong", {}, title), createText(detail))))));
    });
  }, signal);
  return [
    createHeading("Set up", "Add a camera, and adapt the model to what it sees."),
    createColumns(cameraList, createCard("Add a camera", createCameraForm())),
  ];
}
