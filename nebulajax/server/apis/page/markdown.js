// Shows the usual Markdown of a reply, with each character in its proposer's colour. All else,
// HTML, links and images included, stays as it was written.

import { element } from "./dom.js";

const FENCE = /^\s*(`{3,})[^`]*$/;
const TABLE_RULE = /^\s*\|(\s*:?-+:?\s*\|)+\s*$/;
const INLINE = /`([^`]+)`|\*\*(?=\S)(.+?)\*\*|(?<![\w*])\*(?=[^\s*])([^*]*[^\s*])\*(?![\w*])/g;

export class ProposedText {
  text = "";
  #proposers = [];  // For each character.
  #shown = [];  // Each block's element, and where its text began and ended.

  constructor(container) {
    this.container = container;
  }

  add(text, proposer) {
    this.text += text;
    for (let count = 0; count < text.length; count++) this.#proposers.push(proposer);
  }

  // Blocks that have not changed keep their elements, and so whatever is selected in them.
  show() {
    const blocks = blocksOf(this.text);
    const isKept = (shown, at) => shown.start === blocks[at]?.start && shown.end === blocks[at].end;
    const changed = this.#shown.findIndex((shown, at) => !isKept(shown, at));
    if (changed >= 0) this.#shown.splice(changed).forEach((shown) => shown.node.remove());
    for (const block of blocks.slice(this.#shown.length)) {
      const node = this.#render(block);
      this.container.append(node);
      this.#shown.push({ node, start: block.start, end: block.end });
    }
  }

  #render({ kind, lines }) {
    if (kind === "code") {
      return element("pre", "", ...lines.length ? this.#spans(lines[0].start, lines.at(-1).end) : []);
    }
    if (kind === "table") {
      return element("table", "", ...lines.map((line, at) => this.#row(line, at ? "td" : "th")));
    }
    const { text, start, end } = lines[0];
    const heading = /^#{1,6} +/.exec(text);
    if (heading) return element("p", "heading", ...this.#inline(start + heading[0].length, end));
    const bullet = /^(\s*)[-*+] +/.exec(text);
    if (bullet) return element("p", "item", `${bullet[1]}• `, ...this.#inline(start + bullet[0].length, end));
    return element("p", /^\s*\d+[.)] /.test(text) ? "item" : "", ...this.#inline(start, end));
  }

  #row({ text, start }, tag) {
    const cells = [...text.trimEnd().matchAll(/\|((?:\\\||[^|])+)/g)].map((cell) => {
      const from = start + cell.index + 1;
      return element(tag, "", ...this.#inline(from, from + cell[1].length));
    });
    return element("tr", "", ...cells);
  }

  #inline(start, end) {
    const nodes = [];
    let done = start;
    for (const found of this.text.slice(start, end).matchAll(INLINE)) {
      const from = start + found.index;
      const to = from + found[0].length;
      nodes.push(...this.#spans(done, from));
      if (found[1]) nodes.push(element("code", "", ...this.#spans(from + 1, to - 1)));
      if (found[2]) nodes.push(element("strong", "", ...this.#inline(from + 2, to - 2)));
      if (found[3]) nodes.push(element("em", "", ...this.#inline(from + 1, to - 1)));
      done = to;
    }
    return [...nodes, ...this.#spans(done, end)];
  }

  #spans(start, end) {
    const spans = [];
    for (let at = start + 1; at <= end; at++) {
      if (at < end && this.#proposers[at] === this.#proposers[start]) continue;
      spans.push(element("span", this.#proposers[start], this.text.slice(start, at)));
      start = at;
    }
    return spans;
  }
}

function linesOf(text) {
  let start = 0;
  return text.split("\n").map((line) => {
    const placed = { text: line, start, end: start + line.length };
    start = placed.end + 1;
    return placed;
  });
}

// A block is some code, a table, or any other line.
function blocksOf(text) {
  const lines = linesOf(text);
  const blocks = [];
  for (let at = 0; at < lines.length; at++) {
    const first = lines[at];
    const fence = FENCE.exec(first.text)?.[1];
    const block = { kind: "line", start: first.start, lines: [first] };
    if (fence) {
      Object.assign(block, { kind: "code", lines: [] });
      while (++at < lines.length && lines[at].text.trim() !== fence) block.lines.push(lines[at]);
    } else if (isTableRow(first) && TABLE_RULE.test(lines[at + 1]?.text ?? "")) {
      block.kind = "table";
      for (at++; isTableRow(lines[at + 1]); at++) block.lines.push(lines[at + 1]);
    }
    block.end = lines[at]?.end ?? text.length;
    if (first.text.trim()) blocks.push(block);
  }
  return blocks;
}

const isTableRow = (line) => line?.text.trimStart().startsWith("|");
