// A run's events, in order and each once, however often the socket drops.
import { lossOf } from "./read.js";

const FIRST_WAIT_MS = 500;
const LONGEST_WAIT_MS = 15000;

export function follow(runId, seq, onEvent, onConnection, onLoss) {
  let wait = FIRST_WAIT_MS;
  let socket, timer, isLost;

  function connect() {
    clearTimeout(timer);
    if (isLost) return;
    const scheme = location.protocol === "https:" ? "wss" : "ws";
    socket = new WebSocket(`${scheme}://${location.host}/ws/runs/${runId}/?after=${seq}`);
    const began = Date.now();
    socket.onopen = () => onConnection(true);
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.seq <= seq) return;
      seq = event.seq ?? seq;
      onEvent(event);
    };
    socket.onclose = async () => {
      // A socket that opens only to close at once must not reset the backoff.
      if (Date.now() - began > LONGEST_WAIT_MS) wait = FIRST_WAIT_MS;
      retry();
      const loss = await lossOf(runId);
      if (!loss) return;
      isLost = true;
      onLoss(loss);
    };
  }

  function retry() {
    onConnection(false);
    clearTimeout(timer);
    timer = setTimeout(connect, wait * (0.75 + Math.random() / 2));
    wait = Math.min(2 * wait, LONGEST_WAIT_MS);
  }

  // After a change of network, a socket can look open for minutes while nothing reaches it.
  addEventListener("online", () => {
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    wait = FIRST_WAIT_MS;
    retry();
  });
  connect();
}
