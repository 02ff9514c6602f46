// Bar charts in SVG, each with its data as a table.

import { createElement, createSvgElement, setChildren } from "./dom.js";

const HEIGHT = 190;
const MARGIN = { top: 8, bottom: 22, left: 38 };
const MIN_TICK_SPACING = 62;

/** The smallest of 1, 2, 5, 10, 20 ... for which four steps reach `maxValue`. */
function computeTickStep(maxValue) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(maxValue / 4, 1)));
  return magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude * 4 >= maxValue);
}

function drawBars(width, buckets, series) {
  const maxValue = Math.max(1, ...series.flatMap(({ values }) => values));
  const tickStep = computeTickStep(maxValue);
  const tickCount = Math.ceil(maxValue / tickStep);
  const baseline = HEIGHT - MARGIN.bottom;
  const toY = (value) => baseline - (Math.max(value, 0) / (tickStep * tickCount)) * (baseline - MARGIN.top);
  const bucketWidth = (width - MARGIN.left) / buckets.length;
  const barWidth = Math.min((bucketWidth * 0.76) / series.length, 34);
  const labelInterval = Math.ceil(MIN_TICK_SPACING / bucketWidth);
  const toX = (index) => MARGIN.left + index * bucketWidth;

  const gaps = buckets.map((bucket, index) => bucket.isUnobserved &&
    createSvgElement("rect", { class: "gap", x: toX(index), y: MARGIN.top, width: bucketWidth + 0.5, height: baseline - MARGIN.top }));
  const grid = Array.from({ length: tickCount + 1 }, (_, index) => {
    const y = toY(index * tickStep);
    const label = (index * tickStep).toLocaleString(undefined, { notation: "compact" });
    return [
      createSvgElement("line", { x1: MARGIN.left, x2: width, y1: y, y2: y }),
      createSvgElement("text", { x: MARGIN.left - 8, y: y + 4, "text-anchor": "end" }, label),
    ];
  });
  const bars = buckets.map((bucket, index) => {
    const centre = toX(index + 0.5);
    const drawBar = ({ name, values }, seriesIndex) => values[index] > 0 && createSvgElement("rect", {
      class: `series-${seriesIndex}`,
      x: centre + (seriesIndex - series.length / 2) * barWidth,
      y: toY(values[index]),
      width: barWidth * 0.92,
      height: baseline - toY(values[index]),
      rx: Math.min(barWidth / 4, 3),
    }, createSvgElement("title", {}, `${bucket.label}. ${name}: ${values[index]}`));
    const hasLabel = index % labelInterval === 0 && centre < width - 16;
    return [series.map(drawBar), hasLabel && createSvgElement("text", { x: centre, y: HEIGHT - 4, "text-anchor": "middle" }, bucket.label)];
  });
  return [gaps, grid, bars];
}

function createTable(buckets, series) {
  const createTableRow = (tag, cells) => createElement("tr", {}, cells.map((cell) => createElement(tag, {}, String(cell ?? "–"))));
  return createElement("table", {},
    createTableRow("th", ["Time", ...series.map(({ name }) => name)]),
    buckets.map((bucket, index) => createTableRow("td", [bucket.label, ...series.map(({ values }) => values[index])])));
}

/** `buckets` holds { label, isUnobserved }, and `series` holds one or two { name, values }. */
export function createBarChart(buckets, series) {
  const svg = createSvgElement("svg", { class: "chart", role: "img", "aria-label": series.map(({ name }) => name).join(" and ") });
  const figure = createElement("figure", {}, svg);
  new ResizeObserver(() => figure.clientWidth && setChildren(svg, drawBars(figure.clientWidth, buckets, series))).observe(figure);
  const legend = createElement("div.legend", {},
    series.map(({ name }, index) => createElement(`span.series-${index}`, {}, name)),
    buckets.some((bucket) => bucket.isUnobserved) && createElement("span", {}, "Not watched"));
  const tableBox = createElement("div.scroll", { tabindex: 0 });
  const ontoggle = () => setChildren(tableBox, createTable(buckets, series));
  return [figure, legend, createElement("details", { ontoggle }, createElement("summary.small", {}, "Show the numbers"), tableBox)];
}
