// Pointer and keyboard editing of one line or zone on a stage.

import { createSvgElement } from "./dom.js";
import { formatPoints } from "./stage.js";

const KEY_STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const MIN_DRAG_PIXELS = 12;
const MIN_VERTEX_COUNTS = { line: 2, zone: 3 };

export class ShapeEditor {
  draft = null; // { kind, name, savedName, points, min_stay }
  #drag = null; // { origin, points, indices }. `indices` is null until a drag on the background becomes a line.

  /** `onCreate(points)` must set `draft` to a new line. `onChange()` is called after the draft's points change. */
  constructor(stage, { onCreate, onChange }) {
    this.stage = stage;
    this.onCreate = onCreate;
    this.onChange = onChange;
    stage.element.classList.add("editable");
    stage.svg.addEventListener("pointermove", (event) => this.#continueDrag(event));
    stage.svg.addEventListener("lostpointercapture", (event) => {
      if (event.target === stage.svg) this.#drag = null;
    });
    stage.svg.addEventListener("pointerdown", (event) => {
      if (stage.size && !this.draft) this.startDrag(event, null);
    });
  }

  /** Move the draft's vertices at `indices` with the pointer, or all of them by default. */
  startDrag(event, indices = [...this.draft.points.keys()]) {
    if (!event.isPrimary || event.button !== 0) return;
    event.stopPropagation();
    event.preventDefault();
    this.stage.svg.setPointerCapture(event.pointerId);
    this.#drag = { origin: this.#toFramePoint(event), points: this.draft?.points, indices };
  }

  /** An invisible outline that is wide enough for a finger. */
  drawHitArea({ kind, points }, onpointerdown) {
    return createSvgElement(kind === "zone" ? "polygon" : "polyline", { class: "hit-area", points: formatPoints(points), onpointerdown });
  }

  drawDraft(label) {
    if (!this.draft) return [];
    const { kind, points } = this.draft;
    const edgeStarts = kind === "zone" ? points : points.slice(0, -1);
    return [
      kind === "zone" ? this.stage.drawZone(points, label) : this.stage.drawLine(points, label),
      this.drawHitArea(this.draft, (event) => this.startDrag(event)),
      edgeStarts.map((_, index) => this.#drawMidpoint(index)),
      points.map((point, index) => this.#drawHandle(point, 22, 7, {
        "data-key": `vertex-${index}`,
        "aria-label": `Point ${index + 1}. Arrow keys move it, and Delete removes it.`,
        onpointerdown: (event) => this.startDrag(event, [index]),
        onkeydown: (event) => this.#handleVertexKey(event, index),
      })),
    ];
  }

  #drawMidpoint(index) {
    const { points } = this.draft;
    const next = points[(index + 1) % points.length];
    const midpoint = points[index].map((value, axis) => Math.round((value + next[axis]) / 2));
    const insertVertex = () => this.#setPoints(points.toSpliced(index + 1, 0, midpoint));
    return this.#drawHandle(midpoint, 10, 4, {
      class: "handle midpoint",
      "data-key": `midpoint-${index}`,
      "aria-label": `Add a point after point ${index + 1}`,
      onpointerdown: (event) => {
        insertVertex();
        this.startDrag(event, [index + 1]);
      },
      onkeydown: (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        event.target.dataset.key = `vertex-${index + 1}`; // Moves the focus to the new vertex.
        insertVertex();
      },
    });
  }

  #drawHandle([cx, cy], hitRadius, radius, attributes) {
    const { scale } = this.stage;
    return [
      createSvgElement("circle", { class: "handle", role: "button", tabindex: 0, cx, cy, r: hitRadius * scale, ...attributes }),
      createSvgElement("circle", { cx, cy, r: radius * scale }),
    ];
  }

  #handleVertexKey(event, index) {
    const { kind, points } = this.draft;
    if (event.key in KEY_STEPS) {
      const distance = Math.ceil(this.stage.size[0] / 200) * (event.shiftKey ? 5 : 1);
      this.#movePoints(points, [index], KEY_STEPS[event.key].map((step) => step * distance));
    } else if (["Delete", "Backspace"].includes(event.key) && points.length > MIN_VERTEX_COUNTS[kind]) {
      event.target.dataset.key = "vertex-0";
      this.#setPoints(points.toSpliced(index, 1));
    } else {
      return;
    }
    event.preventDefault();
  }

  #continueDrag(event) {
    if (!this.#drag || !event.isPrimary) return;
    const { origin } = this.#drag;
    const offset = this.#toFramePoint(event).map((value, axis) => value - origin[axis]);
    if (!this.#drag.indices) {
      if (Math.hypot(...offset) < MIN_DRAG_PIXELS * this.stage.scale) return;
      this.#drag = { origin, points: [origin, origin], indices: [1] };
      this.onCreate([origin, this.#toFramePoint(event)]);
    }
    if (this.draft) this.#movePoints(this.#drag.points, this.#drag.indices, offset);
  }

  /** The offset is limited so that the moved vertices stay in the frame. */
  #movePoints(points, indices, offset) {
    const limitedOffset = offset.map((distance, axis) => {
      const values = indices.map((index) => points[index][axis]);
      const minOffset = Math.min(-Math.min(...values), 0);
      const maxOffset = Math.max(this.stage.size[axis] - Math.max(...values), 0);
      return Math.min(Math.max(distance, minOffset), maxOffset);
    });
    const movePoint = (point) => point.map((value, axis) => Math.round(value + limitedOffset[axis]));
    this.#setPoints(points.map((point, index) => (indices.includes(index) ? movePoint(point) : point)));
  }

  #setPoints(points) {
    this.draft.points = points;
    this.onChange();
  }

  #toFramePoint(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.stage.overlay.getScreenCTM().inverse());
    return [Math.round(x), Math.round(y)];
  }
}
