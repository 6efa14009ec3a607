// The launch form: links that must not lose what was typed, and how many runs a sweep has.
import { element } from "./dom.js";

const form = document.getElementById("launch");

/** A preset, another kind of run and the run file's editor are sent the form, which the server gives back. */
function sendAlong(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const { href, dataset } = event.currentTarget;
  const formAction = dataset.then === "keep" ? href : form.action;
  form.requestSubmit(form.appendChild(element("button", { name: "then", value: dataset.then, formAction, hidden: true })));
}

/** The browser's Back button loads the form afresh, unless the browser has kept the whole page. */
function offerWhatWasTyped() {
  form.addEventListener("submit", () => history.replaceState({ typed: JSON.stringify(Object.fromEntries(new FormData(form))) }, ""));
  if (!history.state?.typed || performance.getEntriesByType("navigation")[0]?.type !== "back_forward") return;
  const fields = { csrfmiddlewaretoken: form.elements.csrfmiddlewaretoken.value, typed: history.state.typed, then: "keep" };
  const inputs = Object.entries(fields).map(([name, value]) => element("input", { type: "hidden", name, value }));
  const offer = ["You had filled in this form.", element("button", { className: "small" }, "Restore what you typed")];
  form.before(element("form", { method: "post", action: form.action, className: "banner row spread" }, ...inputs, ...offer));
}

/** Commas within quotes and brackets separate nothing. */
function countValues(text) {
  let plain = text.replace(/"(\\.|[^"\\])*"|'[^']*'/g, "x").trim().replace(/^\[([^\[\]]*|\s*\[.*\]\s*)\]$/, "$1");
  for (let before; before !== plain; ) [before, plain] = [plain, plain.replace(/\[[^\[\]]*\]|\{[^{}]*\}/g, "x")];
  return plain.split(",").filter((each) => each.trim()).length;
}

if (form) {
  for (const link of document.querySelectorAll("a[data-then]")) link.addEventListener("click", sendAlong);
  offerWhatWasTyped();
  const launch = form.querySelector("button.primary");
  const single = launch.textContent;
  const showCount = () => {
    const counts = [...form.querySelectorAll("#seeds, #grid input")].map((field) => countValues(field.value)).filter(Boolean);
    const runs = counts.reduce((product, each) => product * each, 1);
    launch.textContent = counts.length ? `Launch ${runs.toLocaleString("en")} run${runs === 1 ? "" : "s"}` : single;
  };
  for (const type of ["input", "click"]) form.addEventListener(type, () => setTimeout(showCount));
  showCount();
  if (form.elements.seeds.value || form.querySelector("#grid [data-item]")) form.querySelector("details:has(#sweep)").open = true;
}
