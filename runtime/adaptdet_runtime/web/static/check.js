// Check the counts: collect clips, ask for the true count of each, and show the estimated error.

import { buildUrl, getCamera, sendRequest, startPolling, store } from "./api.js";
import {
  createButton, createCard, createColumns, createElement, createField, createForm, createHeading, createListItem,
  createRow, createSelect, createText, formatDuration, formatTime, renderOnChange,
} from "./dom.js";
import { Stage } from "./stage.js";

const PERIOD_CHOICES = [[900, "The next 15 minutes"], [3600, "The next hour"], [28800, "The next 8 hours"], [86400, "The next 24 hours"]];
const PLAYBACK_RATES = [[0.25, "Quarter speed"], [0.5, "Half speed"], [1, "Normal speed"], [2, "Double speed"]];

function createStepper(label, name, value) {
  const input = createElement("input", { id: `answer-${name}`, name, type: "number", min: 0, max: 999, required: true, value, inputmode: "numeric" });
  return createElement("div", {},
    createElement("label", { for: input.id }, label),
    createElement("div.stepper", {},
      createButton("−", () => input.stepDown(), { "aria-label": `One fewer ${name}`, tabindex: -1 }),
      input,
      createButton("+", () => input.stepUp(), { "aria-label": `One more ${name}`, tabindex: -1 })));
}

class CheckView {
  query = { camera: getCamera().name };
  element = createElement("div.stack");
  progress = createElement("progress", { "aria-label": "Collecting clips" });
  progressText = createText("", "small");
  state = null;
  clipIndex = null; // Set while the user revisits an answered clip.
  playbackRate = 1;
  requestCount = 0;
  pendingCount = 0;

  constructor(signal) {
    this.signal = signal;
    startPolling(() => !this.pendingCount && this.sendAndRender("GET", "check"), 1000, signal);
  }

  /** Every check endpoint returns the whole state. */
  async sendAndRender(method, path, body) {
    const requestNumber = ++this.requestCount;
    this.pendingCount += 1;
    const state = await sendRequest(method, path, this.query, body).finally(() => { this.pendingCount -= 1; });
    if (requestNumber !== this.requestCount) return;
    this.state = state;
    if (method !== "GET") this.clipIndex = null;
    this.render();
  }

  render() {
    const { open: check, results } = this.state;
    if (check?.stage === "collecting") {
      if (check.progress != null) this.progress.value = check.progress;
      this.progressText.textContent = `${formatDuration(check.seconds)} of video seen so far.`;
    }
    renderOnChange(this.element, [check?.stage, check?.answers, this.clipIndex, results], () => {
      if (check?.clips?.length === 0) return createCard("No clips were collected", createText("The camera sent too little video. Cancel this check, and start another."), createRow(this.createCancelButton()));
      if (check?.stage === "answering") return this.createClipView(check);
      return createColumns([check && this.createProgressCard(check), this.createResultCards(results)], !check && this.createStartCard());
    });
  }

  createStartCard() {
    const { lines, is_live: isLive } = getCamera();
    if (!lines.length) {
      return createCard("Start a check", createText("There is no line to check yet."), createRow(createElement("a.button.primary", { href: "#draw" }, "Draw a line")));
    }
    const fields = [
      createField("Line", createSelect({ name: "line" }, lines.map(({ name }) => [name, name]))),
      isLive && createField("Take clips from", createSelect({ name: "seconds" }, PERIOD_CHOICES, 3600)),
      createText(`Clips show people${store.status.blur ? " without blur" : ""}. They stay on this computer, and are deleted when the check ends, or after a week.`, "small"),
    ];
    const startCheck = (values) => this.sendAndRender("POST", "check", { line: values.get("line"), seconds: Number(values.get("seconds") ?? 3600) });
    return createCard("Start a check", createForm(fields, "Start", startCheck));
  }

  createCancelButton() {
    const cancelCheck = () => confirm("Cancel this check, and delete its clips?") && this.sendAndRender("DELETE", "check");
    return createButton("Cancel the check", cancelCheck, { class: "danger" });
  }

  createProgressCard(check) {
    return createCard(`Collecting clips of ${check.line}`,
      createText("You can close this page and come back. Clips are picked at random, from busy and quiet moments alike."),
      this.progress,
      this.progressText,
      createRow(createButton("Use the clips so far", () => this.sendAndRender("POST", "check/stop"), { class: "primary" }), this.createCancelButton()));
  }

  createResultCards([latest, ...earlier]) {
    if (!latest) {
      return createCard("How a check works", createElement("ul.list", {},
        createListItem("Clips are collected", "The counter keeps short clips of one line, five minutes in all at most."),
        createListItem("You count", "For each clip, you say how many people crossed. Our count is hidden, so that it cannot sway you."),
        createListItem("You get the error", "The result says how far off the line's count is, and how sure that is.")));
    }
    const describeResult = (result) => `${result.line} · ${formatTime(result.time)} · ${result.clip_count} clips from ${formatDuration(result.seconds)} of video`;
    return [
      createCard(null, createText(describeResult(latest), "small"), createText(latest.headline, "headline"), latest.details.map((text) => createText(text))),
      earlier.length > 0 && createCard("Earlier checks", createElement("ul.list", {}, earlier.map((result) => createListItem(result.headline, describeResult(result))))),
    ];
  }

  createClipView(check) {
    const index = this.clipIndex ?? Math.min(check.answers.length, check.clips.length - 1);
    const [inCount, outCount] = check.answers[index] ?? [0, 0];
    const video = createElement("video", { src: buildUrl("check/clip", { ...this.query, id: check.clips[index].id }), autoplay: true, playsinline: true });
    video.muted = true;
    video.defaultPlaybackRate = this.playbackRate;
    video.playbackRate = this.playbackRate;
    const stage = new Stage(this.signal, () => stage.drawLine(check.points), video);
    stage.setGeometry(check.size, check.clips[index].shift);
    const playhead = createElement("progress", { value: 0, "aria-label": "Position in the clip" });
    video.addEventListener("timeupdate", () => playhead.setAttribute("value", video.currentTime / video.duration));
    const replayClip = () => {
      video.currentTime = 0;
      return video.play();
    };
    const setPlaybackRate = (event) => {
      this.playbackRate = Number(event.target.value);
      video.playbackRate = this.playbackRate;
    };
    const isLast = index === check.clips.length - 1;
    const finishCheck = () => this.sendAndRender("POST", "check/finish");
    const saveAnswer = async (values) => {
      await this.sendAndRender("PUT", "check/answer", { index, in: Number(values.get("in")), out: Number(values.get("out")) });
      if (isLast) await finishCheck();
    };
    const showPreviousClip = () => {
      this.clipIndex = index - 1;
      this.render();
    };
    const fields = [createStepper("Crossed with the arrow (in)", "in", inCount), createStepper("Crossed against it (out)", "out", outCount)];
    // On a touch screen, the focus would open a keyboard over the clip.
    if (matchMedia("(hover: hover)").matches) queueMicrotask(() => fields[0].querySelector("input").select());
    return createColumns(
      [stage.element, playhead, createRow(createButton("Play again", replayClip), createSelect({ "aria-label": "Speed", onchange: setPlaybackRate }, PLAYBACK_RATES, this.playbackRate))],
      [
        createCard(`Clip ${index + 1} of ${check.clips.length}`,
          createText(`How many people cross ${check.line}? Some clips have nobody.`, "small"),
          createForm(fields, isLast ? "See the result" : "Next clip", saveAnswer, createButton("Back", showPreviousClip, { disabled: index === 0 }))),
        createRow(check.can_finish && createButton("Finish early", finishCheck), this.createCancelButton()),
      ]);
  }
}

export function renderCheck(signal) {
  return [createHeading("Check the counts", "Count a few short clips yourself, and learn how accurate a line is."), new CheckView(signal).element];
}
