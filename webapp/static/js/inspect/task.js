// One task's reward over the run.
import { pickableChart, trainingAndHeldOut } from "./series.js";

const figure = document.getElementById("task-chart");
const points = JSON.parse(document.getElementById("task-points").textContent);
const training = points.filter((point) => !point.evaluation);
const [steps, lines] = trainingAndHeldOut(training, points.filter((point) => point.evaluation), "mean");

function open({ step, isHeldOut }) {
  const filter = isHeldOut ? "eval_step" : "step";
  location.assign(`${figure.dataset.rollouts}&${filter}=${step}#matches`);
}

if (lines.length) pickableChart(figure, "number", open).show(steps, lines);
