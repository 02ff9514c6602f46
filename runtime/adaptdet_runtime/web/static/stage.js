// A camera image or clip with an SVG overlay in frame pixels.

import { sendRequest, startPolling, store } from "./api.js";
import { createElement, createSvgElement, setChildren } from "./dom.js";

const STATE_LABELS = {
  connecting: "Connecting",
  running: "Counting",
  away: "Not connected",
  finished: "Counted to the end",
  failed: "Stopped",
};

export function createStateBadge(camera) {
  const isHealthy = ["running", "finished"].includes(camera.state);
  return createElement(isHealthy ? "span.badge" : "span.badge.warning", {}, STATE_LABELS[camera.state]);
}

export function formatPoints(points) {
  return points.map((point) => point.join(",")).join(" ");
}

export class Stage {
  size = null; // [width, height] of the frame
  shift = [0, 0]; // How far the scene has moved since the shapes were drawn
  overlay = createSvgElement("g");
  svg = createSvgElement("svg", {}, this.overlay);
  message = createElement("p");
  #drawOverlay;

  /** `drawOverlay()` returns the overlay's children. It is called whenever the size changes. */
  constructor(signal, drawOverlay, media = createElement("img", { alt: "The camera's picture", hidden: true })) {
    this.#drawOverlay = drawOverlay;
    this.media = media;
    this.element = createElement("div.stage", {}, media, this.svg, this.message);
    const observer = new ResizeObserver(() => this.redraw());
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  /** Frame pixels per CSS pixel. */
  get scale() {
    return this.size[0] / (this.element.clientWidth || this.size[0]);
  }

  setGeometry(size, shift) {
    if (String([size, shift]) === String([this.size, this.shift])) return;
    this.size = size;
    this.shift = shift;
    this.element.style.setProperty("--aspect", size[0] / size[1]);
    this.svg.setAttribute("viewBox", `0 0 ${size.join(" ")}`);
    this.overlay.setAttribute("transform", `translate(${shift.join(" ")})`);
    this.redraw();
  }

  redraw() {
    if (!this.size) return;
    const focusKey = this.overlay.contains(document.activeElement) && document.activeElement.dataset.key;
    setChildren(this.overlay, this.#drawOverlay());
    if (focusKey) this.overlay.querySelector(`[data-key="${focusKey}"]`)?.focus({ preventScroll: true });
  }

  /** Poll the camera's latest frame until `signal` aborts. */
  showCamera(name, intervalMilliseconds, signal, { width = innerWidth < 600 ? 800 : 1280, onFrame = () => {} } = {}) {
    let frameId = "";
    const loadFrame = async () => {
      const blur = Number(localStorage.getItem("blur") === "true");
      const frame = await sendRequest("GET", "frame", { camera: name, previous: frameId, width, blur });
      if (signal.aborted) return;
      const camera = store.status.cameras.find((candidate) => candidate.name === name);
      const placeholder = frame.id ? "" : "Waiting for a picture…";
      this.message.textContent = camera?.error ?? placeholder;
      if (!frame.image) return;
      frameId = frame.id;
      this.media.src = frame.image;
      this.media.hidden = false;
      this.setGeometry(frame.size, frame.shift);
      onFrame(frame);
    };
    startPolling(loadFrame, intervalMilliseconds, signal);
  }

  /** Text centred on the point, and moved inside the frame if needed. */
  drawLabel(text, [x, y]) {
    const fontSize = 13.5 * this.scale;
    const halfWidth = Math.min(text.length * fontSize * 0.31, this.size[0] / 2) + 4 * this.scale;
    const position = {
      x: Math.min(Math.max(x, halfWidth), this.size[0] - halfWidth),
      y: Math.min(Math.max(y, fontSize), this.size[1] - fontSize),
    };
    return createSvgElement("text", { ...position, "font-size": fontSize }, text);
  }

  /** A polyline with its `in` arrow on the longest segment. */
  drawLine(points, label, className = "") {
    const segments = points.slice(1).map((end, index) => [points[index], end]);
    const getLength = ([start, end]) => Math.hypot(end[0] - start[0], end[1] - start[1]);
    const [start, end] = segments.reduce((longest, segment) => (getLength(segment) > getLength(longest) ? segment : longest));
    const step = this.scale / (getLength([start, end]) || 1);
    const [dx, dy] = [0, 1].map((axis) => (end[axis] - start[axis]) * step);
    const offsetMidpoint = (inward, along = 0) => [
      (start[0] + end[0]) / 2 + dy * inward + dx * along,
      (start[1] + end[1]) / 2 - dx * inward + dy * along,
    ];
    const arrow = [[0], [30], [22, -7], [30], [22, 7]].map((offset) => offsetMidpoint(...offset));
    const [topX, topY] = points.reduce((highest, point) => (point[1] < highest[1] ? point : highest));
    return [
      [points, arrow].map((path) => createSvgElement("polyline", { class: `shape ${className}`, points: formatPoints(path) })),
      this.drawLabel("in", offsetMidpoint(43)),
      label && this.drawLabel(label, [topX, topY - 19 * this.scale]),
    ];
  }

  drawZone(points, label) {
    const meanX = points.reduce((sum, point) => sum + point[0], 0) / points.length;
    const bottomY = Math.max(...points.map((point) => point[1]));
    return [
      createSvgElement("polygon", { class: "shape zone", points: formatPoints(points) }),
      label && this.drawLabel(label, [meanX, bottomY - 22 * this.scale]),
    ];
  }
}
