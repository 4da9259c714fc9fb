// Calls this server. Paths are relative, so the page also works under a proxy's prefix.

const KEY = "nebulajax.key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) {  // A header takes bytes, each as one character.
    const bytes = new TextEncoder().encode(sessionStorage.getItem(KEY));
    headers.Authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  }
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);  // A proxy's errors are not ours.
  throw new Refusal(response.status, body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function get(path) {
  return (await call(path)).json();
}

// Yields each chunk of a streamed chat completion.
export async function* chatChunks(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended in the middle of the reply.");
}
