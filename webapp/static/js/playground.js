// Sends one message to the base and the trained model. Each goes on from its own replies.
import { DEADLINE_MS, element } from "./dom.js";

const REPLY_DEADLINE_MS = 660_000; // The server gives up on the model after ten minutes, and says so.
const byId = (id) => document.getElementById(id);
const form = byId("chat");
const sides = [...document.querySelectorAll("[data-model]")].map((view) => ({ view, history: [] }));
const endpoint = () => byId("phase")?.dataset.endpoint;
const thumbnail = (url, ...more) => element("span", { className: "thumbnail" }, element("img", { src: url, alt: "An image of the message" }), ...more);
let attached = [];
let reading = null;

function attach(urls) {
  attached = urls;
  const remove = (at) => element("button", { type: "button", ariaLabel: "Remove this image", onclick: () => attach(urls.toSpliced(at, 1)) }, "×");
  byId("attached").replaceChildren(...urls.map((url, at) => thumbnail(url, remove(at))));
  byId("message").required = !urls.length;
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
}

/** Nothing is sent meanwhile, since the message would go without them. */
async function attachBlobs(blobs) {
  const wanted = (reading = Promise.all(blobs.map(async (blob) => dataUrl(await blob))));
  const urls = await wanted.catch(() => null);
  if (reading !== wanted) return;
  reading = null;
  attach([...attached, ...(urls ?? [])]);
  if (!urls) byId("attached").append("An image could not be read.");
}

async function stored(sha256) {
  const response = await fetch(`/images/${sha256}/`, { signal: AbortSignal.timeout(DEADLINE_MS) });
  if (!response.ok) throw new Error(response.statusText);
  return response.blob();
}

function turn(role, text, note = "", images = []) {
  const header = element("header", {}, role === "user" ? "You" : "Assistant", element("small", {}, note));
  const made = element("article", { className: "turn" }, header);
  if (images.length) made.append(element("span", { className: "thumbnails" }, ...images.map((url) => thumbnail(url))));
  if (text || !images.length) made.append(element("div", { className: text ? "said" : "unsaid" }, text || "No text"));
  made.dataset.role = role;
  return made;
}

async function complete(model, messages) {
  const response = await fetch(`${endpoint()}v1/chat/completions`, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-CSRFToken": byId("serving").csrfmiddlewaretoken.value },
    body: JSON.stringify({ model, messages, temperature: +byId("temperature").value, max_tokens: +byId("max-tokens").value }),
    signal: AbortSignal.timeout(REPLY_DEADLINE_MS),
  }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (!response?.ok || !answer) throw new Error(answer?.error?.message ?? answer?.body?.[0] ?? "The server did not answer.");
  return answer;
}

/** Whether it was answered. */
async function ask({ view, history }, text, images) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), ...(text ? [{ type: "text", text }] : [])];
  const content = images.length ? parts : text;
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const [asked, waiting] = [{ role: "user", content }, element("div", { className: "unsaid" }, "Writing…")];
  const shown = turn("user", text, "", images);
  view.querySelector(".banner")?.remove();
  view.append(shown, waiting);
  try {
    const { choices: [{ message, finish_reason: reason }], usage } = await complete(view.dataset.model, [...system, ...history, asked]);
    history.push(asked, message);
    const reply = [message.reasoning_content, message.content].filter(Boolean).join("\n\n");
    waiting.replaceWith(turn("assistant", reply, `${usage.completion_tokens} tokens${reason === "length" ? ", cut off" : ""}`));
    return true;
  } catch (error) {
    shown.remove(); // It is no part of this side's conversation.
    waiting.replaceWith(element("p", { className: "banner error", role: "alert" }, error.message));
    return false;
  }
}

function clear() {
  for (const side of sides) {
    side.history = [];
    side.view.replaceChildren();
  }
}

async function send(event) {
  event.preventDefault();
  if (form.ariaBusy || reading || !endpoint()) return;
  const [text, images] = [byId("message").value, attached];
  byId("message").value = "";
  attach([]);
  form.ariaBusy = "true";
  const answered = await Promise.all(sides.map((side) => ask(side, text, images)));
  form.ariaBusy = null;
  if (answered.includes(true)) return;
  byId("message").value = [text, byId("message").value].filter(Boolean).join("\n\n");
  attach([...images, ...attached]);
  htmx.trigger(byId("state"), "refresh");
}

function showExample({ system, user, images }) {
  [byId("system").value, byId("message").value] = [system, user];
  attach([]);
  attachBlobs(images.map(stored));
}

if (form) {
  const examples = JSON.parse(byId("examples").textContent);
  let shown = 0;
  form.addEventListener("submit", send);
  byId("clear").addEventListener("click", clear);
  byId("example")?.addEventListener("click", () => {
    clear();
    showExample(examples[++shown % examples.length]);
  });
  attachBlobs(examples[0]?.images.map(stored) ?? []);
  byId("attach").addEventListener("click", () => byId("image-files").click());
  byId("image-files").addEventListener("change", ({ target }) => {
    attachBlobs([...target.files]);
    target.value = "";
  });
  byId("message").addEventListener("paste", ({ clipboardData }) => {
    // Text that is copied from a spreadsheet comes with an image of itself.
    if (!clipboardData.types.includes("text/plain")) attachBlobs([...clipboardData.files].filter(({ type }) => type.startsWith("image/")));
  });
  document.addEventListener("htmx:afterSwap", () => (byId("send").disabled = !endpoint()));
  byId("message").addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
  });
  // The status and what else names the endpoint come with each poll of its state. Screen readers should hear only changes.
  document.addEventListener("htmx:oobBeforeSwap", ({ detail }) => (detail.shouldSwap = detail.fragment.textContent !== detail.target.textContent));
}
