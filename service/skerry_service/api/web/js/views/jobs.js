// The first view: free devices, the queue, and all jobs.

import { json } from "../api.js";
import { h, update } from "../dom.js";
import { compact, counted, duration, number, secondsBetween } from "../format.js";
import { repeat } from "../repeat.js";
import { changed, compareLink, jobLink, remember, setTitle, setting } from "../route.js";
import * as ui from "../widgets.js";
import { blockTiles } from "./cluster.js";
import { MAX_COMPARED } from "./compare.js";
import { queueCard } from "./queue.js";

const PAGE = 25;
const ACTIVE = ["starting", "running", "recovering"];
const STATES = ["queued", ...ACTIVE, "paused", "succeeded", "failed", "cancelled"];
const FILTERS = [["", "All states"], [ACTIVE.join(), "active"], ...STATES.map((s) => [s, s])];
const COLUMNS = [
  ...["", "Job", "State", "Step", "Loss.number.wide", "Tokens/s.number.wide", "Owner.wide"],
  ...["Time.number.wide", "Submitted.number.wide"],
];

const picked = new Set(); // outlives the view, so that jobs can be picked from several pages

function row(job, redraw) {
  const box = h("input", {
    type: "checkbox",
    "aria-label": `Compare ${job.name}`,
    checked: picked.has(job.id),
    disabled: !picked.has(job.id) && picked.size >= MAX_COMPARED,
    onchange() {
      if (!picked.delete(job.id)) picked.add(job.id);
      redraw();
    },
  });
  const note = job.state === "failed" ? job.reason : job.name !== job.id && job.id;
  const isTimed = job.started_at && (job.finished_at || ACTIVE.includes(job.state));
  return h(
    "tr",
    { "data-key": job.id },
    h("td.tight", {}, box),
    h(
      "td.name",
      {},
      h("a", { href: jobLink(job.id) }, job.name),
      h("small", { title: note }, note),
    ),
    h("td", { title: job.reason }, ui.badge(job.state)),
    h("td.steps", {}, ui.stepOf(job.step, job.steps), ui.progress(job.step, job.steps)),
    h("td.number.wide", {}, number(job.loss)),
    h("td.number.wide", {}, compact(job.tokens_per_s)),
    h("td.wide", {}, job.owner),
    h(
      "td.number.wide",
      {},
      isTimed ? duration(secondsBetween(job.started_at, job.finished_at)) : "–",
    ),
    h("td.number.wide", {}, ui.when(job.created_at)),
  );
}

/** The address holds the cursor of every page so far, so that there is a way back. */
const cursors = () => setting("pages")?.split(",") ?? [];

function pager({ items, next, total }, go) {
  const button = (text, pages) =>
    h("button", { disabled: !pages, onclick: () => go({ pages: pages.join() }) }, text);
  const start = cursors().length * PAGE;
  const shown =
    total > items.length && items.length ? `${start + 1}–${start + items.length} of ` : "";
  return h(
    "div.row",
    {},
    h("span.faint.grow", {}, shown + counted(total, "job")),
    button("Newer", start > 0 && cursors().slice(0, -1)),
    button("Older", next && [...cursors(), next]),
  );
}

function nothing() {
  if (setting("search") || setting("state") || setting("pages")) return ui.empty("No job matches.");
  return ui.empty("No jobs yet. Submit one with ", h("code", {}, "skerry submit job.yaml"), ".");
}

function jobsCard(until) {
  const [errors, showError] = ui.errorBox();
  const [body, actions] = [h("div.stack", {}, ui.empty("Loading…")), h("div.row")];
  let page;

  function draw() {
    const rows = page.items.map((job) => row(job, draw));
    update(
      body,
      rows.length ? ui.table(COLUMNS, rows) : nothing(),
      page.total > 0 && pager(page, go),
    );
    const clear = () => {
      picked.clear();
      draw();
    };
    update(
      actions,
      picked.size > 0 && h("button.quiet", { onclick: clear }, "Clear"),
      picked.size > 0 &&
        h("a.button.primary", { href: compareLink(picked) }, `Compare ${picked.size}`),
    );
  }

  async function load(signal) {
    const state = setting("state")?.split(",");
    const query = { state, search: setting("search"), cursor: cursors().at(-1), limit: PAGE };
    page = await json("summaries", { query, signal });
    draw();
  }

  function go(changes) {
    if (changes.pages === undefined) remember({ ...changes, pages: null });
    else history.pushState(null, "", changed(changes));
    reload();
  }

  const reload = repeat(load, until, showError);
  const search = h("input", {
    type: "search",
    maxlength: 200,
    value: setting("search"),
    placeholder: "Name, id or owner",
    "aria-label": "Search",
    oninput: () => go({ search: search.value.trim() }),
  });
  const filter = ui.select(FILTERS, setting("state"), (state) => go({ state }));
  filter.ariaLabel = "State";
  return ui.card("Jobs", h("div.row", {}, search, filter, h("span.grow"), actions), errors, body);
}

export function jobsView(until) {
  setTitle("Jobs");
  const [errors, showError] = ui.errorBox();
  const tiles = h("div.tiles.blocks");
  const load = async (signal) => update(tiles, blockTiles(await json("cluster", { signal })));
  repeat(load, until, showError);
  const title = h("h1.unseen", {}, "Jobs");
  return h("div.stack", {}, title, errors, tiles, queueCard(until), jobsCard(until));
}
