// Reads from the REST API, with the page's session.
import { DEADLINE_MS } from "../dom.js";

const LOSSES = { 401: "signed-out", 403: "signed-out", 404: "gone" };
let loss;

const get = (path) => fetch(`/api/v1/${path}`, { signal: AbortSignal.timeout(DEADLINE_MS) }).catch(() => null);

/** Null if that failed. */
export async function read(path, query = {}) {
  const response = loss ? null : await get(`${path}?${new URLSearchParams(query)}`);
  return response?.ok ? response.json().catch(() => null) : null;
}

/** Why the run can no longer be read, if that is so. A refused socket cannot be told from a server that is down. */
export async function lossOf(runId) {
  loss ??= LOSSES[(await get(`runs/${runId}/`))?.status];
  return loss;
}
