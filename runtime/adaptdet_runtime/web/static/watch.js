// Watch: the live image with tracks, anchors and today's counts.

import { getCamera, store, subscribeToStatus } from "./api.js";
import {
  createCard, createColumns, createElement, createFigures, createHeading, createRow, createSvgElement, createText,
  createToggle, renderOnChange,
} from "./dom.js";
import { Stage, createStateBadge, formatPoints } from "./stage.js";

const TRAIL_LENGTH = 30; // Frames
const GOLDEN_ANGLE = 137.5; // Degrees of hue between consecutive track ids
const NEGATIVE_INSIDE_NOTE = "More people have left than came in. Some were inside before counting began, or an arrow points the wrong way.";
const VIEW_WARNINGS = {
  blocked: "Something is blocking the camera.",
  moved: "The camera has been moved. Check that the lines are still in the right place.",
  unfamiliar: "The picture is much darker or brighter than what the model learned from.",
};

function createCountCards(camera) {
  if (!camera.lines.length && !camera.zones.length) {
    const link = createElement("a.button.primary", { href: "#draw" }, "Draw a line");
    return createCard("Nothing to count yet", createText("Draw a line or a zone, and its counts appear here."), createRow(link));
  }
  const period = camera.is_live ? "today" : "in all";
  return [
    camera.lines.map((line) => createCard(line.name, createFigures({ [`In ${period}`]: line.in, [`Out ${period}`]: line.out }))),
    camera.groups.map((group) => createCard(group.name, createFigures({ "Inside now": group.inside }), group.inside < 0 && createText(NEGATIVE_INSIDE_NOTE, "small"))),
    camera.zones.map((zone) => createCard(zone.name, createFigures({ "There now": zone.occupancy, [`Visits ${period}`]: zone.visits }))),
  ];
}

export function renderWatch(signal) {
  let tracks = [];
  let trails = new Map();
  const stage = new Stage(signal, () => [
    getCamera().zones.map((zone) => stage.drawZone(zone.points, `${zone.name}: ${zone.occupancy}`)),
    createSvgElement("g", { transform: `translate(${-stage.shift[0]} ${-stage.shift[1]})` }, tracks.map(drawTrack)),
    getCamera().lines.map((line) => stage.drawLine(line.points, `${line.name}: ${line.in} in, ${line.out} out`)),
  ]);

  function drawTrack({ id, box: [x1, y1, x2, y2], anchor: [cx, cy] }) {
    const colour = `hsl(${(id * GOLDEN_ANGLE) % 360} 90% 68%)`;
    return [
      createSvgElement("rect", { class: "track", stroke: colour, x: x1, y: y1, width: x2 - x1, height: y2 - y1, rx: 4 * stage.scale }),
      createSvgElement("polyline", { class: "track", stroke: colour, points: formatPoints(trails.get(id)) }),
      createSvgElement("circle", { class: "anchor", fill: colour, stroke: "#000", cx, cy, r: 4 * stage.scale }),
    ];
  }

  function handleFrame(frame) {
    tracks = frame.tracks;
    trails = new Map(tracks.map(({ id, anchor }) => [id, [...(trails.get(id) ?? []), anchor].slice(-TRAIL_LENGTH)]));
    stage.redraw();
  }

  const blurToggle = createToggle("Blur people", {
    checked: store.status.blur || localStorage.getItem("blur") === "true",
    disabled: store.status.blur,
    onchange: (event) => localStorage.setItem("blur", event.target.checked),
  });
  stage.showCamera(getCamera().name, 100, signal, { onFrame: handleFrame });

  const stateRow = createRow();
  const counts = createElement("div.stack");
  const warning = createText("", "notice warning");
  subscribeToStatus(() => {
    const camera = getCamera();
    renderOnChange(stateRow, camera.state, () => createStateBadge(camera));
    renderOnChange(counts, [camera.lines, camera.zones, camera.groups], () => createCountCards(camera));
    warning.textContent = VIEW_WARNINGS[camera.view] ?? "";
    stage.redraw();
  }, signal);
  return [
    createHeading("Watch", "A person is counted a moment after their dot crosses a line or enters a zone."),
    createColumns([warning, stage.element, createElement("div.row.spread", {}, stateRow, blurToggle)], counts),
  ];
}
