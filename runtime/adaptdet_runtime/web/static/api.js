// The JSON API, and the status that all views share.

export const store = {
  status: null,
  cameraName: localStorage.getItem("camera"),
  events: new EventTarget(),
};

export function buildUrl(path, query = {}) {
  return `api/${path}?${new URLSearchParams(query)}`;
}

/** Returns the parsed response. Throws an Error with a message for the user. */
export async function sendRequest(method, path, query = {}, body = {}) {
  const options = method === "GET" ? {} : { headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response;
  try {
    response = await fetch(buildUrl(path, query), { method, ...options });
  } catch {
    throw new Error("The counter is not answering.");
  }
  const result = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(result.error ?? `The counter answered with error ${response.status}.`);
  return result;
}

/** Send a change, then reload the status. */
export async function sendChange(...parameters) {
  const result = await sendRequest(...parameters);
  await refreshStatus();
  return result;
}

let statusRequestCount = 0;
let appliedRequestNumber = 0;

export async function refreshStatus() {
  const requestNumber = ++statusRequestCount;
  const status = await sendRequest("GET", "status");
  if (requestNumber < appliedRequestNumber) return;
  appliedRequestNumber = requestNumber;
  store.status = status;
  store.events.dispatchEvent(new Event("status"));
}

/** The selected camera, or else the first. Undefined if there is none. */
export function getCamera() {
  return store.status.cameras.find((camera) => camera.name === store.cameraName) ?? store.status.cameras[0];
}

export function selectCamera(name) {
  store.cameraName = name;
  localStorage.setItem("camera", name);
}

/** Call `listener` now and after every status update, until `signal` aborts. */
export function subscribeToStatus(listener, signal) {
  store.events.addEventListener("status", listener, { signal });
  listener();
}

/** Run `task` repeatedly until `signal` aborts. A hidden tab sends no request, so the server encodes nothing. */
export async function startPolling(task, intervalMilliseconds, signal) {
  while (!signal?.aborted) {
    const deadline = performance.now() + intervalMilliseconds;
    let minDelay = 10;
    try {
      if (!document.hidden) await task();
    } catch (error) {
      console.warn(error);
      minDelay = 1000;
    }
    await new Promise((resolve) => setTimeout(resolve, Math.max(deadline - performance.now(), minDelay)));
  }
}
