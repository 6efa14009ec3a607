// The run page: it starts from the server's snapshot, and applies events from there on.
import { sendLive } from "./actions.js";
import { RunCurves } from "./curves.js";
import { followLogs } from "./logs.js";
import { addSample, dropSamplesAfter } from "./samples.js";
import { showConnection, showLoss, showProgress, showReward, showStatus } from "./status.js";
import { follow } from "./stream.js";
import { startTabs } from "./tabs.js";

const BATCH_MS = 150;
const RETRY_MS = 3000;
const STEPS_KEPT = 60;
const run = JSON.parse(document.getElementById("snapshot").textContent);
const trains = Boolean(document.getElementById("curves"));
const byStep = (records) => new Map(records.map((record) => [record.step, record]));
const inOrder = (records) => [...records.values()].sort((a, b) => a.step - b.step);
const steps = byStep(run.steps);
const evaluations = byStep(run.evaluations);
const curves = trains && new RunCurves(run);
const revisedAfter = Number([...document.querySelectorAll("[data-revised]")].at(-1)?.dataset.change ?? 0);
const hasLatestReward = ({ step }) => !revisedAfter || step > revisedAfter;
const isActive = () => ["queued", "running"].includes(run.status.status);

// A catch-up brings many events at once, so they mark what is stale and drawing follows in batches.
const stale = new Set();
let isDrawing = false;

async function invalidate(...parts) {
  for (const part of parts) stale.add(part);
  if (isDrawing) return;
  isDrawing = true;
  try {
    while (stale.size) {
      await draw();
      await new Promise((resolve) => setTimeout(resolve, BATCH_MS));
    }
  } finally {
    isDrawing = false;
  }
}

async function draw() {
  stale.delete("status");
  showStatus(run.status);
  if (trains) {
    const [trained, heldOut] = [inOrder(steps), inOrder(evaluations)];
    showProgress(run.status, trained, run.max_minutes);
    showReward("reward", trained.filter(hasLatestReward));
    showReward("held-out", heldOut.filter(hasLatestReward));
    curves.draw();
  }
  for (const id of ["health", "ledger", "evaluations", "checkpoints", "parts", "behaviours"]) {
    const source = stale.delete(id) && document.getElementById(id)?.getAttribute("hx-get");
    if (source) await htmx.ajax("get", source, `#${id}`).catch(() => {}); // `fragment:failed` tries again.
  }
}

/** They take a while to work out, so only while their tab is open, and not for every step of a fast run. */
function followBehaviours(section) {
  let shownAt;
  const refresh = () => {
    if (section.hidden || document.hidden || shownAt === run.status.step) return;
    shownAt = run.status.step;
    invalidate("behaviours");
  };
  new IntersectionObserver(refresh).observe(section);
  setInterval(refresh, RETRY_MS);
}

const handlers = {
  status(event) {
    // These poll while the run goes on, and learn from the server whether it does.
    if (event.status !== run.status.status) {
      invalidate("health", "ledger", "parts");
      document.body.dispatchEvent(new Event("run:status"));
    }
    run.status = event;
    invalidate("status");
  },
  resumed(event) {
    if (!event.superseded_steps) return;
    for (const records of [steps, evaluations]) {
      for (const step of records.keys()) if (step > event.step) records.delete(step);
    }
    dropSamplesAfter(event.step);
    curves.reload();
    invalidate("status", "evaluations", "health", "ledger");
  },
  step(event) {
    steps.set(event.step, event);
    run.status.step = event.step;
    // The tiles need only the run's first steps and its latest.
    if (event.step > 2 * STEPS_KEPT) steps.delete(event.step - STEPS_KEPT);
    curves.addStep(event);
    invalidate("status");
  },
  eval(event) {
    evaluations.set(event.step, event);
    if (trains) curves.addEvaluation();
    invalidate("evaluations", "checkpoints");
  },
  change: () => location.reload(), // Settings, limits, revisions and marks all come with the page.
  finding: () => invalidate("health"),
  sample: (event) => addSample(run, event),
  checkpoint() {
    document.getElementById("with-rl")?.removeAttribute("hidden");
    invalidate("checkpoints");
  },
  checkpoints_removed: () => invalidate("checkpoints"),
  pin: () => invalidate("checkpoints"),
  part: () => invalidate("parts"),
  export: () => invalidate("checkpoints"),
};

run.samples.forEach(handlers.sample);
invalidate("status");
startTabs();
document.querySelectorAll("#behaviour-section").forEach(followBehaviours);
addEventListener("fragment:failed", ({ target, detail }) => detail.isPoll || setTimeout(invalidate, RETRY_MS, target.id));
followLogs(run.id, isActive);
addEventListener("submit", sendLive);
follow(run.id, run.seq, (event) => handlers[event.type]?.(event), showConnection, showLoss);
