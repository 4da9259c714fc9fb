// The live view of the engine, from successive readings of /stats.

import { byId, element, percent } from "./dom.js";

const WINDOW_MS = 3000;  // Rates are over so long, since one chunk of a prompt can take seconds.
const POOLS = {
  draft: ["Draft pool", "It proposes tokens."],
  target: ["Target pool", "It verifies them, and has the last word."],
  both: ["Draft and target together", "Each worker proposes and verifies on one device."],
};

const readings = [];

export function showStats(stats) {
  readings.push({ ms: performance.now(), stats });
  while (readings.length > 2 && readings.at(-1).ms - readings[1].ms >= WINDOW_MS) readings.shift();
  const before = readings[0].stats;
  const seconds = (readings.at(-1).ms - readings[0].ms) / 1000;
  // A counter falls when the server has been restarted.
  const rate = (now, earlier = 0) => (seconds ? Math.max(now - earlier, 0) / seconds : 0);

  const figures = {
    "rate-out": rate(stats.generated_tokens, before.generated_tokens).toFixed(1),
    "rate-in": rate(stats.prefilled_tokens, before.prefilled_tokens).toFixed(0),
    "tokens-a-round": stats.rounds ? (stats.generated_tokens / stats.rounds).toFixed(1) : "–",
    acceptance: stats.proposed_tokens ? percent(stats.accepted_tokens / stats.proposed_tokens) : "–",
    running: Math.max(stats.active_requests - stats.queued_requests, 0),
    queued: stats.queued_requests,
  };
  for (const [id, text] of Object.entries(figures)) byId(id).textContent = text;

  const earlierBusy = new Map(before.workers.map((worker) => [worker.index, worker.busy_s]));
  const loadOf = (worker) => rate(worker.busy_s, earlierBusy.get(worker.index));
  byId("pools").replaceChildren(...Object.keys(POOLS).map((role) => pool(role, stats.workers, loadOf)));
  byId("host").replaceChildren(bar("KV", stats.host_kv_usage));
  byId("places").replaceChildren(...places(stats));
}

function pool(role, allWorkers, loadOf) {
  const workers = allWorkers.filter((worker) => worker.role === role);
  if (!workers.length) return "";
  const [title, purpose] = POOLS[role];
  const cards = workers.map((worker) => {
    const restarts = worker.restarts ? ` · restarts: ${worker.restarts}` : "";
    const name = element("div", "", `Worker ${worker.index} · ${worker.state}${restarts}`);
    return element("div", `worker ${worker.state}`, name, bar("load", loadOf(worker)), bar("KV", worker.kv_usage));
  });
  return element("div", `${role}-pool`, element("h3", "", title), element("p", "note", purpose), ...cards);
}

function places({ proposed_by_position: proposed, accepted_by_position: accepted }) {
  if (!proposed[0]) return [element("p", "note", "Nothing has been proposed yet.")];
  return proposed.filter(Boolean).map((count, place) => bar(`${place + 1}`, accepted[place] / count));
}

function bar(label, share) {
  const text = percent(Math.min(share, 1));
  const fill = element("div", "fill");
  fill.style.width = text;
  return element("div", "bar", element("span", "", label), element("div", "track", fill), element("span", "", text));
}
