// The images that go with the next message: chosen, pasted or dropped.

import { byId, element } from "./dom.js";

let urls = [];

export function startImages() {
  byId("attach").addEventListener("click", () => byId("files").click());
  byId("files").addEventListener("change", (event) => {
    attach(event.target.files);
    event.target.value = "";
  });
  byId("message").addEventListener("paste", (event) => attach(event.clipboardData.files));
  byId("chat").addEventListener("dragover", (event) => event.preventDefault());
  byId("chat").addEventListener("drop", (event) => {
    if (event.dataTransfer.files.length) event.preventDefault();
    attach(event.dataTransfer.files);
  });
}

export const attachedImages = () => urls;

export function setImages(given) {
  urls = given;
  byId("attached").replaceChildren(...urls.map((url, index) => {
    const button = element("button", "quiet", thumbnail(url), "×");
    button.ariaLabel = "Remove this image";
    button.addEventListener("click", () => setImages(urls.filter((_, other) => other !== index)));
    return button;
  }));
}

export const thumbnail = (url) => Object.assign(element("img", "thumbnail"), { src: url, alt: "An image" });

async function attach(files) {
  if (byId("attach").hidden) return;  // The model takes none.
  const added = await Promise.all([...files].map(asDataUrl));
  setImages([...urls, ...added]);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
