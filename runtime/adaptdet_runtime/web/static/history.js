// History: counts, occupancy, dwell, the heat map and outages for a day, week, month or year.

import { buildUrl, getCamera, sendRequest, store } from "./api.js";
import { createBarChart } from "./chart.js";
import {
  createButton, createCard, createElement, createFigures, createHeading, createListItem, createRow, createSvgElement,
  createText, formatDuration, formatTime, setChildren,
} from "./dom.js";
import { Stage } from "./stage.js";

const PERIOD_DAYS = { Day: 1, Week: 7, Month: 30, Year: 365 };
const MAX_LISTED_OUTAGES = 50;

function addDays(date, dayCount) {
  return new Date(Date.parse(date) + dayCount * 86400000).toISOString().slice(0, 10);
}

function createShapeCards(history) {
  const labelFormat = history.interval === "hour" ? { hour: "numeric" } : { day: "numeric", month: "short" };
  const buckets = history.starts.map((start, index) => ({
    label: formatTime(start, labelFormat),
    isUnobserved: history.observed_seconds[index] === 0 && Date.parse(start) < Date.parse(store.status.time),
  }));
  const createChart = (series) => createBarChart(buckets, Object.entries(series).map(([name, values]) => ({ name, values })));
  const formatDwell = (seconds) => (seconds == null ? null : formatDuration(seconds));
  return [
    history.lines.map((line) => createCard(line.name,
      createFigures({ In: line.total.in, Out: line.total.out }),
      createChart({ In: line.in, Out: line.out }))),
    history.groups.map((group) => createCard(group.name, createChart({ [history.interval === "hour" ? "Inside at the end of the hour" : "Most inside"]: group.inside }))),
    history.zones.map((zone) => createElement("div.pair", {},
      createCard(`${zone.name}: occupancy`,
        createFigures({ "Most at once": zone.total.max_occupancy, "On average": zone.total.mean_occupancy }),
        createChart({ "Most at once": zone.max_occupancy, "On average": zone.mean_occupancy })),
      createCard(`${zone.name}: visits`,
        createFigures({ Visits: zone.total.visits, "Average stay": formatDwell(zone.total.mean_dwell) }),
        createChart({ "Average stay (s)": zone.mean_dwell, "Median stay (s)": zone.median_dwell })))),
  ];
}

function createOutageCard(history) {
  const createItem = ({ start, seconds }) => createListItem(formatTime(start), `Away for ${formatDuration(seconds)}`);
  const observedSeconds = history.observed_seconds.reduce((sum, seconds) => sum + seconds, 0);
  const summary = history.outages.length ? "Nobody was counted at these times." : "There were no breaks.";
  return createCard("When the camera was away",
    createText(observedSeconds ? `It watched for ${formatDuration(observedSeconds)}. ${summary}` : "It did not watch in this period."),
    createElement("ul.list.scroll", { tabindex: 0 }, history.outages.slice(-MAX_LISTED_OUTAGES).toReversed().map(createItem)),
    history.outages.length > MAX_LISTED_OUTAGES && createText(`These are the latest ${MAX_LISTED_OUTAGES} of ${history.outages.length}.`, "small"));
}

export function renderHistory(signal) {
  const camera = getCamera();
  const today = store.status.time.slice(0, 10);
  let dayCount = 1;
  let heatmap = null;
  let loadCount = 0;
  const stage = new Stage(signal, () => heatmap?.image &&
    createSvgElement("image", { href: heatmap.image, width: stage.size[0], height: stage.size[1], preserveAspectRatio: "none" }));
  stage.showCamera(camera.name, 30000, signal);
  const heatmapCaption = createText("", "small");
  const heatmapCard = createCard("Where people spend time", stage.element, heatmapCaption);
  const content = createElement("div.stack");
  const dateInput = createElement("input", { type: "date", "aria-label": "Last day shown", onchange: loadHistory });
  const csvLink = createElement("a.button", { download: "" }, "Download CSV");
  const reportLink = createElement("a.button", { download: "" }, "Weekly report");
  const periodButtons = Object.entries(PERIOD_DAYS).map(([label, days]) => createButton(label, () => {
    dayCount = days;
    return loadHistory();
  }));

  function movePeriod(direction) {
    dateInput.value = addDays(dateInput.value || today, direction * dayCount);
    return loadHistory();
  }

  async function loadHistory() {
    const loadNumber = ++loadCount;
    const query = { camera: camera.name, end: dateInput.value, days: dayCount }; // The server chooses an empty date.
    for (const button of periodButtons) button.ariaPressed = PERIOD_DAYS[button.textContent] === dayCount;
    try {
      const history = await sendRequest("GET", "history", query);
      if (loadNumber !== loadCount) return;
      query.end = history.end;
      dateInput.value = history.end;
      csvLink.href = buildUrl("history.csv", query);
      reportLink.href = buildUrl("report.html", { end: query.end });
      const undatedNotice = history.is_undated && createText("This video has no date, so its first frame is shown at 1 January 1970. Put its start in the file's name, such as 20270131_090000, to date it.", "notice");
      setChildren(content, undatedNotice, createShapeCards(history), createElement("div.pair", {}, heatmapCard, createOutageCard(history)));
      const latestHeatmap = await sendRequest("GET", "heatmap", query);
      if (loadNumber !== loadCount) return;
      heatmap = latestHeatmap;
      heatmapCaption.textContent = heatmap.image ? "Brighter means more time spent there." : "No paths are stored for this period.";
      stage.redraw();
    } catch (error) {
      setChildren(content, createText(error.message, "error"));
    }
  }

  loadHistory();
  return [
    createHeading("History", "Counts by hour and by day, in the counter's local time."),
    createElement("div.row.spread", {},
      createRow(periodButtons),
      createRow(createButton("‹", () => movePeriod(-1), { "aria-label": "Earlier" }), dateInput, createButton("›", () => movePeriod(1), { "aria-label": "Later" })),
      createRow(csvLink, reportLink)),
    content,
  ];
}
