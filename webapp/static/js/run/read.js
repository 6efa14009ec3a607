// Reads from the REST API, with the page's session.
import { DEADLINE_MS } from "../dom.js";

/** Null if that failed. */
export async function read(path, query = {}) {
  try {
    const url = `/api/v1/${path}?${new URLSearchParams(query)}`;
    const response = await fetch(url, { signal: AbortSignal.timeout(DEADLINE_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}
