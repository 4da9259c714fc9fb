// The conversation: sends a turn, and shows its reply as it streams.

import { chatChunks } from "./api.js";
import { byId, element, percent } from "./dom.js";
import { attachedImages, setImages, startImages, thumbnail } from "./images.js";
import { ProposedText } from "./markdown.js";

const FOLLOW_WITHIN_PIXELS = 60;

let messages = [];
let running = null;  // The AbortController of the reply under way.

export function startChat() {
  startImages();
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else send();
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) send();
  });
  byId("colour").addEventListener("change", (event) => {
    byId("chat").classList.toggle("coloured", event.target.checked);
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    setImages([]);
    byId("turns").replaceChildren(byId("welcome"));
    byId("welcome").hidden = false;
  });
}

async function send() {
  const content = byId("message").value;
  const images = attachedImages();
  if (!content.trim() && !images.length) return;
  const conversation = messages;  // A new chat may begin before this reply has ended.
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const turn = { role: "user", content: parts.length ? [...parts, { type: "text", text: content }] : content };
  const reply = new Reply();
  byId("message").value = "";
  setImages([]);
  byId("welcome").hidden = true;
  byId("turns").append(element("p", "user", ...images.map(thumbnail), content), reply.node);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  running = new AbortController();
  byId("send").textContent = "Stop";
  try {
    for await (const chunk of chatChunks(fieldsFor([...conversation, turn]), running.signal)) {
      reply.add(chunk);
    }
    reply.end();
  } catch (error) {
    reply.end(running.signal.aborted ? null : error.message);
    if (!reply.answer.text && conversation === messages) {
      byId("message").value ||= content;
      if (!attachedImages().length) setImages(images);
    }
  }
  if (reply.answer.text) conversation.push(turn, { role: "assistant", content: reply.answer.text });
  running = null;
  byId("send").textContent = "Send";
}

function fieldsFor(turns) {
  const number = (id) => (byId(id).value === "" ? null : byId(id).valueAsNumber);
  const system = byId("system").value;
  return {
    messages: system.trim() ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    return_proposers: true,
    stream_options: { continuous_usage_stats: true },
  };
}

class Reply {
  answer = new ProposedText(element("div", "answer"));
  #reasoning = new ProposedText(element("details", "reasoning", element("summary", "", "Reasoning")));
  #figures = element("p", "note figures-of-reply", "Reading…");
  #sentMs = performance.now();
  #first = null;  // The time and the token count of the first chunk.
  #last = null;
  #finishReason = null;
  #isShowDue = false;

  constructor() {
    Object.assign(this.#reasoning.container, { hidden: true, open: true });
    this.node = element("div", "assistant", this.#reasoning.container, this.answer.container, this.#figures);
  }

  add({ choices: [choice], usage }) {
    this.#reasoning.add(choice.delta.reasoning ?? "", choice.proposer);
    if (choice.delta.content && !this.answer.text) this.#reasoning.container.open = false;
    this.answer.add(choice.delta.content ?? "", choice.proposer);
    this.#finishReason = choice.finish_reason;
    this.#last = { ms: performance.now(), usage, proposer: choice.proposer };
    this.#first ??= this.#last;
    if (!this.#isShowDue) requestAnimationFrame(() => this.#show());
    this.#isShowDue = true;
  }

  end(error) {
    this.#finishReason ??= "stopped";
    this.#show();
    if (error) this.node.append(element("p", "error", error));
  }

  #show() {
    this.#isShowDue = false;
    const turns = byId("turns");
    const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < FOLLOW_WITHIN_PIXELS;
    this.#reasoning.container.hidden = !this.#reasoning.text;
    this.#reasoning.show();
    this.answer.show();
    this.#figures.textContent = this.#last ? this.#describe() : "";
    if (follows) turns.scrollTop = turns.scrollHeight;
  }

  #describe() {
    const { usage, ms, proposer } = this.#last;
    const tokens = usage.completion_tokens;
    const accepted = usage.completion_tokens_details.accepted_prediction_tokens;
    // The target adds one token to each round, but for a last one that ends on a proposal.
    const rounds = tokens - accepted + (proposer === "target" || !this.#finishReason ? 0 : 1);
    const later = tokens - this.#first.usage.completion_tokens;
    const parts = [
      `${tokens} tokens`,
      ms > this.#first.ms && later && `${(1000 * later / (ms - this.#first.ms)).toFixed(1)} tokens/s`,
      `${(tokens / rounds).toFixed(1)} a round`,
      `${percent(accepted / tokens)} proposed`,
      `first after ${((this.#first.ms - this.#sentMs) / 1000).toFixed(2)} s`,
      { length: "cut off at the limit", stopped: "stopped" }[this.#finishReason],
    ];
    return parts.filter(Boolean).join(" · ");
  }
}
