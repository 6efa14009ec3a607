// The top of the run page: status, controls, notices, a failure, and the summary tiles.
import { element, setText } from "../dom.js";
import { duration, number, signed } from "../format.js";

const RECENT_STEPS = 10;
const ALLOWED = {
  priority: ["queued"],
  pause: ["queued", "running"],
  resume: ["paused", "failed"],
  further: ["paused", "failed", "succeeded", "stopped"],
  stop: ["queued", "running", "paused"],
};
const UNDER_WAY = { paused: "pausing", stopped: "stopping", failed: "failing", queued: "restarting" };

/** The box follows the run until it is typed in. The server refuses to replace any priority but `was`. */
function showPriority(priority) {
  const box = document.getElementById("priority");
  if (!box) return;
  const { was } = box.form.elements;
  if ([was.value, String(priority)].includes(box.value)) box.value = was.value = priority;
  was.dataset.latest = priority;
}

export function showStatus({ status, requested, phase, error, notices, priority }) {
  showPriority(priority);
  document.getElementById("status").dataset.status = status;
  setText("status", UNDER_WAY[requested] ?? status);
  setText("phase", phase);
  for (const form of document.querySelectorAll("[data-control]")) {
    const { control } = form.dataset;
    form.hidden = !ALLOWED[control].includes(status);
    form.querySelector("button").disabled = Boolean(requested) && requested !== "queued" && !(requested === "paused" && control === "stop");
  }
  const [cause, ...traceback] = error.trim().split("\n");
  document.getElementById("failure").hidden = !cause;
  setText("cause", cause);
  setText("traceback", traceback.join("\n").replace(/^\n+/, ""));
  const list = document.getElementById("notices");
  if (list.textContent !== notices.join("")) {
    list.replaceChildren(...notices.map((notice) => element("p", { className: "banner warning" }, notice)));
  }
}

export function showProgress({ status, step, total_steps: total }, steps, maxMinutes) {
  const times = steps.slice(-RECENT_STEPS).map((each) => each.step_seconds).filter((each) => each != null);
  const pace = times.length ? times.reduce((sum, each) => sum + each) / times.length : null;
  const last = steps.at(-1);
  const spent = last?.train_seconds ?? 0;
  // Whichever limit comes first ends the run.
  const done = Math.max(total ? step / total : 0, maxMinutes ? spent / (60 * maxMinutes) : 0);
  const left = Math.min(total ? (total - step) * pace : Infinity, maxMinutes ? 60 * maxMinutes - spent : Infinity);
  const isAhead = ALLOWED.stop.includes(status) && pace != null && Number.isFinite(left);

  document.getElementById("progress").value = status === "succeeded" ? 1 : done;
  setText("progress-text", `Step ${step.toLocaleString("en")}${total ? ` of ${total.toLocaleString("en")}` : ""}`);
  setText("time-left", duration(isAhead ? Math.max(left, 0) : null));
  setText("time-note", pace == null ? "" : `${duration(pace)} a step`);
  setText("train-time", duration(last?.train_seconds));
  setText("speed-note", last?.tokens_per_second == null ? "" : `${Math.round(last.tokens_per_second).toLocaleString("en")} tokens a second`);
}

/** The latest reward in the tile `id`, and how far it has come. */
export function showReward(id, records) {
  const scored = records.filter((record) => record.reward_mean != null);
  const [first, last] = [scored[0], scored.at(-1)];
  setText(id, number(last?.reward_mean));
  if (!first) return setText(`${id}-note`, "");
  const start = first.step ? `step ${first.step}` : "the start";
  setText(`${id}-note`, first === last ? `at ${start}` : `${signed(last.reward_mean - first.reward_mean)} since ${start}`);
}

export function showConnection(isLive) {
  document.getElementById("connection").dataset.state = isLive ? "live" : "offline";
  setText("connection", isLive ? "Live" : "Offline. Reconnecting…");
}

/** `loss` is the id of the banner that says why the page has stopped. */
export function showLoss(loss) {
  document.getElementById("connection").hidden = true;
  document.getElementById(loss).hidden = false;
  document.getElementById(loss).scrollIntoView({ block: "nearest" });
  addEventListener("htmx:beforeRequest", (event) => event.preventDefault());
}
