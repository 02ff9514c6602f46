// Draw: edit lines and zones over recent trajectories, with suggestions and a recount of the draft.

import { getCamera, sendChange, sendRequest, startPolling, subscribeToStatus } from "./api.js";
import {
  createButton, createCard, createColumns, createElement, createField, createFigures, createForm, createHeading,
  createListItem, createRow, createSvgElement, createText, createToggle, formatDuration, formatTime, renderOnChange,
  setChildren, showToast,
} from "./dom.js";
import { ShapeEditor } from "./editor.js";
import { Stage, formatPoints } from "./stage.js";

// In fractions of the frame
const DEFAULT_POINTS = { line: [[0.5, 0.2], [0.5, 0.95]], zone: [[0.3, 0.45], [0.7, 0.45], [0.7, 0.9], [0.3, 0.9]] };

function listShapes() {
  const { lines, zones } = getCamera();
  const toShape = (kind) => ({ name, points, min_stay, is_entrance }) => ({ kind, name, points, min_stay, is_entrance });
  return [...zones.map(toShape("zone")), ...lines.map(toShape("line"))];
}

function makeUnusedName(kind) {
  const names = listShapes().map((shape) => shape.name);
  const prefix = kind === "line" ? "Line" : "Zone";
  let number = 1;
  while (names.includes(`${prefix} ${number}`)) number += 1;
  return `${prefix} ${number}`;
}

function describePreview(kind, preview) {
  if (!preview.since) return createText("Once people have walked past, this shows what it would have counted.", "small");
  const figures = kind === "line"
    ? { In: preview.in, Out: preview.out }
    : { Visits: preview.visits, "Average stay": preview.mean_dwell && formatDuration(preview.mean_dwell) };
  return [
    createText(`Since ${formatTime(preview.since)}, it would have counted:`, "small"),
    createFigures(figures),
    preview.warning && createText(preview.warning, "notice warning"),
  ];
}

class DrawView {
  query = { camera: getCamera().name };
  analysis = { paths: [], suggestions: [], weak_areas: [] };
  panel = createElement("div.stack");
  previewPanel = createElement("div.stack", { id: "preview", "aria-live": "polite" });
  caption = createText("", "small");
  pathsToggle = createToggle("Show paths", { checked: true, onchange: () => this.stage.redraw() });
  isPreviewRunning = false;
  isPreviewStale = false;

  constructor(signal) {
    this.stage = new Stage(signal, () => this.drawOverlay());
    this.editor = new ShapeEditor(this.stage, {
      onCreate: (points) => this.addShape("line", points),
      onChange: () => this.handleDraftChange(),
    });
    this.stage.showCamera(this.query.camera, 1000, signal, { onFrame: () => this.updatePanel() });
    subscribeToStatus(() => this.updatePanel(), signal);
    startPolling(() => this.loadAnalysis(), 4000, signal);
  }

  async loadAnalysis() {
    this.analysis = await sendRequest("GET", "paths", this.query);
    const { paths, weak_areas: weakAreas } = this.analysis;
    this.caption.textContent = [
      paths.length ? "Green paths show where people have walked." : "Paths appear here as people walk past.",
      weakAreas.length ? "The model often loses people in the orange areas, so keep lines away from them." : "",
    ].join(" ");
    this.handleDraftChange();
    this.updatePanel();
  }

  drawOverlay() {
    const { stage, editor, analysis } = this;
    const drawSavedShape = (shape) => [
      shape.kind === "zone" ? stage.drawZone(shape.points, shape.name) : stage.drawLine(shape.points, shape.name),
      !editor.draft && shape.kind === "line" && editor.drawHitArea(shape, (event) => {
        this.editShape(shape);
        editor.startDrag(event);
      }),
    ];
    const drawWeakArea = ([x1, y1, x2, y2]) => createSvgElement("rect", { class: "weak-area", x: x1, y: y1, width: x2 - x1, height: y2 - y1 });
    const drawPath = (points) => createSvgElement("polyline", { class: "path", points: formatPoints(points) });
    return [
      // A nested <svg> clips the paths to the frame.
      this.pathsToggle.firstChild.checked && createSvgElement("svg", {}, analysis.weak_areas.map(drawWeakArea), analysis.paths.map(drawPath)),
      !editor.draft && analysis.suggestions.map(({ points }, index) => stage.drawLine(points, `Suggestion ${index + 1}`, "suggestion")),
      listShapes().filter((shape) => shape.name !== editor.draft?.savedName).map(drawSavedShape),
      editor.drawDraft(editor.draft?.name),
    ];
  }

  addShape(kind, points) {
    const defaultPoints = DEFAULT_POINTS[kind].map((point) => point.map((value, axis) => Math.round(value * this.stage.size[axis])));
    this.setDraft({ kind, name: makeUnusedName(kind), points: points ?? defaultPoints, min_stay: 0 });
  }

  editShape(shape) {
    this.setDraft({ ...shape, savedName: shape.name });
  }

  setDraft(draft) {
    const hadFocus = this.panel.contains(document.activeElement);
    this.editor.draft = draft;
    setChildren(this.previewPanel);
    this.updatePanel();
    this.handleDraftChange();
    if (hadFocus) (this.stage.svg.querySelector('[data-key="vertex-0"]') ?? this.panel.querySelector("button")).focus();
  }

  /** Redraw, and recount with at most one request in flight. */
  async handleDraftChange() {
    this.stage.redraw();
    this.isPreviewStale = true;
    if (this.isPreviewRunning) return;
    this.isPreviewRunning = true;
    while (this.isPreviewStale && this.editor.draft) {
      this.isPreviewStale = false;
      const { kind, points, min_stay } = this.editor.draft;
      const preview = await sendRequest("POST", "preview", this.query, { kind, points, min_stay }).catch((error) => ({ error }));
      setChildren(this.previewPanel, preview.error ? createText(preview.error.message, "error") : describePreview(kind, preview));
    }
    this.isPreviewRunning = false;
  }

  updatePanel() {
    const { draft } = this.editor;
    if (draft) renderOnChange(this.panel, [draft.kind, draft.savedName], () => this.createDraftCard(draft));
    else renderOnChange(this.panel, [listShapes(), this.analysis.suggestions, this.stage.size], () => this.createListCards());
  }

  createListCards() {
    const isDisabled = !this.stage.size;
    const createShapeItem = (shape) => createListItem(shape.name, shape.kind === "line" ? "Line" : "Zone",
      createButton("Edit", () => this.editShape(shape), { "aria-label": `Edit ${shape.name}`, disabled: isDisabled }));
    const createSuggestionItem = (suggestion, index) =>
      createListItem(`Suggestion ${index + 1}`, `${suggestion.in} in and ${suggestion.out} out lately`,
        createButton("Use", () => this.addShape("line", suggestion.points), { "aria-label": `Use suggestion ${index + 1}`, disabled: isDisabled }));
    return [
      createCard("Lines and zones",
        createText("A line counts people in and out. A zone counts who is there, and for how long.", "small"),
        createElement("ul.list", {}, listShapes().map(createShapeItem)),
        createRow(["line", "zone"].map((kind) => createButton(`Add a ${kind}`, () => this.addShape(kind), { disabled: isDisabled })))),
      this.analysis.suggestions.length > 0 &&
        createCard("Suggested lines", createElement("ul.list", {}, this.analysis.suggestions.map(createSuggestionItem))),
    ];
  }

  createDraftCard(draft) {
    const updateDraft = (changes) => {
      Object.assign(draft, changes);
      this.handleDraftChange();
    };
    const shapeQuery = draft.savedName ? { ...this.query, name: draft.savedName } : this.query;
    const saveShape = async () => {
      const { kind, name, points, min_stay, is_entrance } = draft;
      await sendChange(draft.savedName ? "PUT" : "POST", "shape", shapeQuery, { kind, name, points, min_stay, is_entrance });
      this.setDraft(null);
      showToast(`${name} is saved, and counting.`);
    };
    const deleteShape = async () => {
      if (!confirm(`Delete ${draft.savedName}?`)) return;
      await sendChange("DELETE", "shape", shapeQuery);
      this.setDraft(null);
    };
    const nameInput = createElement("input", { value: draft.name, required: true, maxlength: 60, oninput: (event) => updateDraft({ name: event.target.value }) });
    const stayInput = createElement("input", { type: "number", min: 0, step: "any", value: draft.min_stay, oninput: (event) => updateDraft({ min_stay: Number(event.target.value) }) });
    const entranceToggle = createToggle("It is an entrance: count who is inside", { checked: draft.is_entrance, onchange: (event) => updateDraft({ is_entrance: event.target.checked }) });
    const fields = [
      createField("Name", nameInput),
      draft.kind === "line"
        ? [createRow(createButton("Swap in and out", () => updateDraft({ points: draft.points.toReversed() }))), entranceToggle]
        : createField("Ignore stays shorter than (seconds)", stayInput),
      this.previewPanel,
    ];
    return createCard(`${draft.savedName ? "Edit" : "New"} ${draft.kind}`,
      createText("Drag the large dots, or move them with the arrow keys. A small dot adds a corner.", "small"),
      createForm(fields, "Save", saveShape,
        createButton("Cancel", () => this.setDraft(null)),
        draft.savedName && createButton("Delete", deleteShape, { class: "danger" })));
  }
}

export function renderDraw(signal) {
  const view = new DrawView(signal);
  return [
    createHeading("Draw", "Drag across the picture to draw a line that people's feet cross."),
    createColumns([view.stage.element, createElement("div.row.spread", {}, view.caption, view.pathsToggle)], view.panel),
  ];
}
