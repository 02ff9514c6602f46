// The review: records the user's answers in localStorage, shows the estimate, and saves corrections.json.
(() => {
  const review = readEmbeddedJson("review-data");
  const cards = [...document.querySelectorAll("#review .card")];
  const cardData = [...review.questions, ...review.mistakes, ...review.still];
  const svg = getElement("whole-frame");
  const storageKey = `adaptdet ${review.key}`;
  const state = { answers: cardData.map(() => null), marks: review.frames.map(() => null), frame: 0 };
  try {
    Object.assign(state, JSON.parse(localStorage.getItem(storageKey)));
  } catch {
    // Without localStorage, the answers last until the page is closed.
  }
  let draftBox = null; // The box being drawn, with the mouse or the keyboard
  let dragStart = null;

  function computeProgress() {
    const answerCount = state.answers.slice(0, review.questions.length).filter((answer) => answer !== null).length;
    const checkedFrameCount = state.marks.filter(Boolean).length;
    const estimate = answerCount >= review.questions.length / 2 ? estimateFrom(review, state.answers, state.marks) : {};
    if (!checkedFrameCount) delete estimate.recall;
    return { answerCount, checkedFrameCount, estimate };
  }

  function renderReview() {
    cards.forEach((card, index) => {
      card.dataset.answer = String(state.answers[index]);
      for (const button of card.querySelectorAll("[data-choice]")) {
        button.setAttribute("aria-pressed", button.dataset.choice === card.dataset.answer);
      }
    });
    const frame = review.frames[state.frame];
    const marks = state.marks[state.frame];
    svg.querySelector("image").setAttribute("href", frame.image);
    svg.querySelector("g").replaceChildren(
      ...frame.reported.map((box) => createBoxElement(box, "#35e06f")),
      ...[...(marks ?? []), ...(draftBox ? [draftBox] : [])].map((box) => createBoxElement(box, "#ff4fd8")),
    );
    const status = marks ? `${marks.length} marked` : "not checked yet";
    getElement("frame-status").value = `${state.frame + 1} of ${review.frames.length} (frame ${frame.frame}), ${status}`;
    const { answerCount, checkedFrameCount, estimate } = computeProgress();
    const progress = `${answerCount} of ${review.questions.length} crops and ${checkedFrameCount} of ${review.frames.length} frames checked`;
    const intervals = Object.entries(estimate).map(([name, { low, middle, high }]) => `${name} about ${middle}% (${low} to ${high}%)`);
    getElement("estimate").value = intervals.length
      ? `From your answers: ${intervals.join(", ")}. These are 90% intervals, with ${progress}.`
      : `${progress}. The estimate appears once half of the crops are answered.`;
  }

  function commitState() {
    try {
      localStorage.setItem(storageKey, JSON.stringify(state));
    } catch {
      // Without localStorage, the answers last until the page is closed.
    }
    renderReview();
  }

  function recordAnswer(index, choice) {
    state.answers[index] = choice === "skip" ? choice : choice === "true";
    commitState();
    (index + 1 === review.questions.length ? svg : cards[index + 1])?.focus();
  }

  // Returns a box centred on [x, y], with the size of the nearest reported box.
  function makeDefaultBox([x, y]) {
    const boxes = review.frames.flatMap((frame) => frame.reported);
    const computeDistance = (box) => Math.hypot((box[0] + box[2]) / 2 - x, 2 * ((box[1] + box[3]) / 2 - y));
    boxes.sort((a, b) => computeDistance(a) - computeDistance(b));
    const [x1, y1, x2, y2] = boxes[0] ?? [0, 0, review.height / 12, review.height / 5];
    return [x - (x2 - x1) / 2, y - (y2 - y1) / 2, x + (x2 - x1) / 2, y + (y2 - y1) / 2];
  }

  const makeBoxFromCorners = ([x1, y1], [x2, y2]) => [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
  const hasArea = (box) => box[2] > box[0] && box[3] > box[1];

  function addMark(box) {
    const clippedBox = box.map((value, index) => Math.round(clamp(value, 0, index % 2 ? review.height : review.width)));
    draftBox = null;
    if (hasArea(clippedBox)) state.marks[state.frame] = [...(state.marks[state.frame] ?? []), clippedBox];
    commitState();
  }

  function undoMark() {
    state.marks[state.frame]?.pop();
    commitState();
  }

  function stepFrame(step) {
    state.frame = clamp(state.frame + step, 0, review.frames.length - 1);
    commitState();
  }

  function finishFrame() {
    state.marks[state.frame] ??= [];
    stepFrame(1);
  }

  function moveDraftBox(direction, isResizing) {
    draftBox ??= makeDefaultBox([review.width / 2, review.height / 2]);
    const stepSize = review.height / 80;
    const movedBox = draftBox.map((value, index) => (isResizing && index < 2 ? value : value + direction[index % 2] * stepSize));
    if (hasArea(movedBox)) draftBox = movedBox;
    renderReview();
  }

  function cancelDraftBox() {
    draftBox = null;
    renderReview();
  }

  function saveCorrections() {
    const answers = cardData.map(({ frame, box }, index) => ({ frame, box, person: state.answers[index] }));
    const marks = review.frames.flatMap(({ frame }, index) => (state.marks[index] ?? []).map((box) => ({ frame, box, person: true })));
    const corrections = [...answers.filter(({ person }) => typeof person === "boolean"), ...marks];
    const text = JSON.stringify({ corrections, video: review.video, estimate: computeProgress().estimate }, null, 1);
    const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    Object.assign(document.createElement("a"), { href, download: "corrections.json" }).click();
  }

  cards.forEach((card, index) => {
    card.addEventListener("click", ({ target }) => {
      if (target.dataset.choice) recordAnswer(index, target.dataset.choice);
    });
    card.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const choice = { y: "true", n: "false", s: "skip" }[event.key.toLowerCase()];
      const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
      if (choice) recordAnswer(index, choice);
      else if (step) cards[index + step]?.focus();
      else if (event.key === "Enter" && event.target === card) enlargeImage(card.querySelector(".zoomable"));
      else return;
      event.preventDefault();
    });
  });
  svg.addEventListener("pointerdown", (event) => {
    dragStart = getPointerPosition(svg, event);
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", (event) => {
    if (!dragStart) return;
    draftBox = makeBoxFromCorners(dragStart, getPointerPosition(svg, event));
    renderReview();
  });
  svg.addEventListener("pointerup", (event) => {
    if (!dragStart) return;
    const box = makeBoxFromCorners(dragStart, getPointerPosition(svg, event));
    const isClick = Math.min(box[2] - box[0], box[3] - box[1]) < 3;
    addMark(isClick ? makeDefaultBox(dragStart) : box);
    dragStart = null;
  });
  svg.addEventListener("keydown", (event) => {
    const direction = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (direction) moveDraftBox(direction, event.shiftKey);
    else if (event.key === "Enter" && draftBox) addMark(draftBox);
    else if (event.key === "Enter") finishFrame();
    else if (event.key === "Backspace") undoMark();
    else if (event.key === "Escape") cancelDraftBox();
    else return;
    event.preventDefault();
  });
  getElement("frame-done").addEventListener("click", finishFrame);
  getElement("frame-back").addEventListener("click", () => stepFrame(-1));
  getElement("frame-undo").addEventListener("click", undoMark);
  getElement("save").addEventListener("click", saveCorrections);
  renderReview();
})();
