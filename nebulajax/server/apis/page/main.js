// Starts the page, asks for a key if the server wants one, and keeps the live view fresh.

import { get, hasKey, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { showStats } from "./pools.js";

const POLL_MS = 500;
const RETRY_MS = 2000;

let isModelKnown = false;

async function poll() {
  try {
    if (!document.hidden) await refresh();
    setTimeout(poll, POLL_MS);
  } catch (error) {
    isModelKnown = false;  // Another may be served when it is back.
    if (error.status === 401) return askForKey();
    byId("connection").textContent = error.status ? error.message : "The server does not answer.";
    setTimeout(poll, RETRY_MS);
  }
}

async function refresh() {
  if (!isModelKnown) {
    const [model] = (await get("v1/models")).data;
    byId("model").textContent = model.id;
    byId("attach").hidden = !model.input_modalities?.includes("image");
    isModelKnown = true;
  }
  showStats(await get("stats"));
  byId("connection").textContent = "";
  document.querySelector("main").hidden = false;
}

function askForKey() {
  document.querySelector("main").hidden = true;
  byId("key-error").textContent = hasKey() ? "That key was refused." : "";
  byId("key-form").hidden = false;
  byId("key").focus();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  byId("key-form").hidden = true;
  poll();
});
startChat();
poll();
