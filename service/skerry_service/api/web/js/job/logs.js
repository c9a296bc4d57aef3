// The workers' output, by rank, followed while the job runs.

import { json, save } from "../api.js";
import { h, update } from "../dom.js";
import { clock, whole } from "../format.js";
import { remember, setting } from "../route.js";
import { card, empty, errorBox, select } from "../widgets.js";

const PAGE = 2000;
const SHOWN = 2000;
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

/** Reads on from where it stopped. */
class Reader {
  #cursor = null;

  constructor(id, rank) {
    Object.assign(this, { id, rank });
  }

  async *pages(signal) {
    for (;;) {
      const query = { rank: this.rank, cursor: this.#cursor, limit: PAGE };
      const { items, next, tail } = await json(`jobs/${this.id}/logs`, { query, signal });
      this.#cursor = next ?? tail;
      yield items;
      if (!next) return;
    }
  }
}

async function download({ id, rank }) {
  const parts = [];
  for await (const lines of new Reader(id, rank).pages()) {
    parts.push(lines.map((line) => `${line.time} [${line.rank}] ${line.text}\n`).join(""));
  }
  save(new Blob(parts, { type: "text/plain" }), `${id}${rank ? `-rank-${rank}` : ""}.log`);
}

const row = ({ time, rank, attempt, text }) =>
  h(
    "div.line",
    {},
    h("span.faint", {}, clock(time)),
    h("span.faint", { title: `Attempt ${attempt}` }, `rank ${rank}`),
    h("span", {}, text.replace(TERMINAL_CODES, "")),
  );

export function logsTab({ id, feed, until }) {
  const [errors, showError] = errorBox();
  const box = h("div.log.mono", { tabindex: 0, role: "log", "aria-label": "Output" });
  const [note, chooser] = [h("span.faint.grow"), h("label")];
  const nothing = empty("Loading…");
  let reader = new Reader(id, setting("rank"));
  let [count, ranks] = [0, null];

  async function load(signal) {
    const mine = reader;
    let fresh = [];
    try {
      for await (const lines of reader.pages(signal)) {
        count += lines.length;
        fresh = [...fresh, ...lines].slice(-SHOWN);
      }
    } finally {
      if (mine === reader) append(fresh);
    }
  }

  function append(lines) {
    const follows = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
    box.append(...lines.map(row));
    while (box.childElementCount > SHOWN) box.firstChild.remove();
    if (follows) box.scrollTop = box.scrollHeight;
    update(nothing, count === 0 && "Nothing has been printed.");
    update(note, count > SHOWN && `The last ${whole(SHOWN)} of ${whole(count)} lines.`);
  }

  function choose(rank) {
    remember({ rank });
    [reader, count] = [new Reader(id, rank), 0];
    box.replaceChildren();
    reload();
  }

  function draw() {
    check();
    const workers = Math.max(feed.job.plan?.ranks.length ?? 0, Number(reader.rank) + 1 || 1);
    if (workers === ranks) return;
    ranks = workers;
    const each = Array.from({ length: Math.min(ranks, 2 ** 16) }, (_, rank) => [
      `${rank}`,
      `${rank}`,
    ]);
    chooser.replaceChildren("Rank", select([["", "All"], ...each], reader.rank, choose));
  }

  const { reload, check } = feed.poll(load, until, showError);
  const button = h("button", { onclick: () => download(reader).catch(showError) }, "Download");
  return {
    element: card("Logs", h("div.row", {}, chooser, note, button), errors, nothing, box),
    draw,
  };
}
