// Sends one message to the base and the trained model. Each goes on from its own replies.
import { element } from "./dom.js";

const REPLY_DEADLINE_MS = 660_000; // The server gives up on the model after ten minutes, and says so.
const byId = (id) => document.getElementById(id);
const form = byId("chat");
const sides = [...document.querySelectorAll("[data-model]")].map((view) => ({ view, history: [] }));

function turn(role, text, note = "") {
  const header = element("header", {}, role === "user" ? "You" : "Assistant", element("small", {}, note));
  const made = element("article", { className: "turn" }, header);
  made.append(element("div", { className: text ? "said" : "unsaid" }, text || "No text"));
  made.dataset.role = role;
  return made;
}

async function complete(model, messages) {
  const response = await fetch(`${form.dataset.endpoint}v1/chat/completions`, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-CSRFToken": form.csrfmiddlewaretoken.value },
    body: JSON.stringify({ model, messages, temperature: +byId("temperature").value, max_tokens: +byId("max-tokens").value }),
    signal: AbortSignal.timeout(REPLY_DEADLINE_MS),
  }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (!response?.ok || !answer) throw new Error(answer?.error?.message ?? "The server did not answer.");
  return answer;
}

async function ask({ view, history }, content) {
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const [asked, waiting] = [{ role: "user", content }, element("div", { className: "unsaid" }, "Writing…")];
  view.append(turn("user", content), waiting);
  try {
    const { choices: [{ message, finish_reason: reason }], usage } = await complete(view.dataset.model, [...system, ...history, asked]);
    history.push(asked, message);
    const text = [message.reasoning_content, message.content].filter(Boolean).join("\n\n");
    waiting.replaceWith(turn("assistant", text, `${usage.completion_tokens} tokens${reason === "length" ? ", cut off" : ""}`));
  } catch (error) {
    waiting.replaceWith(element("p", { className: "banner error" }, error.message));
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
  if (form.ariaBusy || byId("send").disabled) return;
  const content = byId("message").value;
  byId("message").value = "";
  form.ariaBusy = "true";
  await Promise.all(sides.map((side) => ask(side, content)));
  form.ariaBusy = null;
}

if (form) {
  const examples = JSON.parse(byId("examples").textContent);
  let shown = 0;
  form.addEventListener("submit", send);
  byId("clear").addEventListener("click", clear);
  byId("example")?.addEventListener("click", () => {
    clear();
    ({ system: byId("system").value, user: byId("message").value } = examples[++shown % examples.length]);
  });
  byId("message").addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
  });
  // The status and the phase come with each poll of the send button. Screen readers should hear only changes.
  document.addEventListener("htmx:oobBeforeSwap", ({ detail }) => (detail.shouldSwap = detail.fragment.textContent !== detail.target.textContent));
}
