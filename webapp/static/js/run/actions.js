// Sends the run page's forms without leaving it. What they change comes back as events.
import { DEADLINE_MS } from "../dom.js";

const REFUSAL_MS = 8000;
let timer;

function refuse(problem) {
  const toast = document.getElementById("refusal");
  toast.textContent = problem;
  toast.hidden = false;
  clearTimeout(timer);
  timer = setTimeout(() => (toast.hidden = true), REFUSAL_MS);
}

export async function sendLive(event) {
  const form = event.target;
  if (event.defaultPrevented || !form.matches("[data-live]")) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  try {
    const body = new FormData(form, event.submitter);
    const address = event.submitter?.getAttribute("formaction") ?? form.action;
    const response = await fetch(address, { method: "POST", body, headers: { Accept: "application/json" }, signal: AbortSignal.timeout(DEADLINE_MS) });
    const { problem } = await response.json();
    if (problem) refuse(problem);
    // The user has been told of the newer value, and may now replace it.
    if (problem && form.elements.was) form.elements.was.value = form.elements.was.dataset.latest;
  } catch {
    refuse("That did not go through. The server may be down, or you may have been signed out.");
  } finally {
    form.ariaBusy = null;
  }
}
