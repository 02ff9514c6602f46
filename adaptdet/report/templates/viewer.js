// The viewer is rendered from `state`. The controls only set it, so form values that a browser restores have no effect.
(() => {
  const data = readEmbeddedJson("viewer-data");
  const frameSlider = getElement("frame");
  const zoomSlider = getElement("zoom");
  const panels = [...document.querySelectorAll(".panel")];
  const state = {
    frame: data.start,
    zoom: 1,
    centre: [data.width / 2, data.height / 2],
    resultIndices: panels.map((_, panelIndex) => Math.min(panelIndex, data.results.length - 1)),
    thresholds: data.results.map((result) => result.threshold),
  };

  function createDetectionElement(box, resultIndex) {
    const [score, track] = box.slice(4);
    const tooltip = `score ${score.toFixed(2)}`;
    if (track < 0) return createBoxElement(box, data.colours[resultIndex % data.colours.length], tooltip);
    return createBoxElement(box, `hsl(${(track * 137.5) % 360} 100% 60%)`, `${tooltip}, track ${track + 1}`);
  }

  function renderViewer() {
    const frame = data.frames[state.frame];
    frameSlider.value = state.frame;
    zoomSlider.value = state.zoom;
    getElement("frame-number").value = `frame ${frame.number}`;
    getElement("zoom-factor").value = `${state.zoom}×`;
    panels.forEach((panel, panelIndex) => {
      const resultIndex = state.resultIndices[panelIndex];
      const threshold = state.thresholds[resultIndex];
      const boxes = frame.boxes[resultIndex].filter((box) => box[4] >= threshold);
      const { low, high } = data.results[resultIndex];
      panel.querySelector("select").selectedIndex = resultIndex;
      Object.assign(panel.querySelector("input"), { min: low, max: high, value: threshold });
      panel.querySelector("output").value = `${threshold.toFixed(2)}: ${boxes.length} ${boxes.length === 1 ? "box" : "boxes"}`;
      panel.querySelector("image").setAttribute("href", frame.image);
      setViewBox(panel.querySelector("svg"), data.width, data.height, state.zoom, state.centre);
      panel.querySelector("g").replaceChildren(...boxes.map((box) => createDetectionElement(box, resultIndex)));
    });
  }

  function bindControl(element, eventType, updateState) {
    element.addEventListener(eventType, (event) => {
      updateState(event);
      renderViewer();
    });
  }

  bindControl(frameSlider, "input", () => (state.frame = frameSlider.valueAsNumber));
  bindControl(zoomSlider, "input", () => (state.zoom = zoomSlider.valueAsNumber));
  panels.forEach((panel, panelIndex) => {
    const select = panel.querySelector("select");
    const slider = panel.querySelector("input");
    const svg = panel.querySelector("svg");
    bindControl(select, "change", () => (state.resultIndices[panelIndex] = select.selectedIndex));
    bindControl(slider, "input", () => (state.thresholds[state.resultIndices[panelIndex]] = slider.valueAsNumber));
    bindControl(svg, "click", (event) => {
      state.centre = getPointerPosition(svg, event);
      state.zoom = Math.max(state.zoom, 3);
    });
  });
  addEventListener("pageshow", () => setTimeout(renderViewer));
  renderViewer();
})();
