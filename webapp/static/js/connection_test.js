// The "Test connection" button: it rests while its test goes on, and brings the result into view.
import { element } from "./dom.js";

const button = document.getElementById("test-connection");
const panel = () => document.getElementById("connection-test");

function reveal() {
  button.disabled = panel().hasAttribute("hx-get");
  panel().scrollIntoView({ block: "nearest", behavior: "smooth" });
}

button?.addEventListener("htmx:beforeSend", () => (button.disabled = true));
document.addEventListener("htmx:afterSwap", ({ detail }) => {
  if (detail.requestConfig.elt === button || !panel().hasAttribute("hx-get")) reveal();
});
document.addEventListener("fragment:failed", ({ detail }) => {
  if (detail.isPoll) return;
  panel().replaceChildren(element("p", { className: "down" }, "The test could not be started. Is Coppice up, and are you signed in?"));
  panel().hidden = false;
  reveal();
});
