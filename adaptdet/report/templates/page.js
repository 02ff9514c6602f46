// Shared by all sections of the page: drawing boxes, enlarging images, and copying the command.
const getElement = (id) => document.getElementById(id);
const readEmbeddedJson = (id) => JSON.parse(getElement(id).textContent);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function createBoxElement([x1, y1, x2, y2], stroke, tooltip) {
  const rect = createSvgElement("rect", { x: x1, y: y1, width: x2 - x1, height: y2 - y1, stroke });
  if (tooltip) rect.appendChild(createSvgElement("title", {})).textContent = tooltip;
  return rect;
}

// Returns the position of a pointer event in the SVG's coordinates, which are the frame's pixels.
function getPointerPosition(svg, event) {
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  return [x, y];
}

// Shows the part of a width × height frame around [x, y], enlarged by `zoom`.
function setViewBox(svg, width, height, zoom, [x, y]) {
  const viewWidth = width / zoom;
  const viewHeight = height / zoom;
  const left = clamp(x - viewWidth / 2, 0, width - viewWidth);
  const top = clamp(y - viewHeight / 2, 0, height - viewHeight);
  svg.setAttribute("viewBox", `${left} ${top} ${viewWidth} ${viewHeight}`);
}

function enlargeImage(button) {
  const dialog = getElement("enlarged");
  dialog.querySelector("div").replaceChildren(button.firstElementChild.cloneNode(true));
  dialog.showModal();
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("#enlarged")) getElement("enlarged").close();
  else if (target.closest(".zoomable")) enlargeImage(target.closest(".zoomable"));
  else if (target.id === "copy") {
    getSelection().selectAllChildren(getElement("command"));
    target.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  }
});
