// Several jobs on one chart. It polls, since a stream for each would use up the connections.

import { json } from "../api.js";
import { Buckets } from "../charts/buckets.js";
import { Chart } from "../charts/chart.js";
import { Controls } from "../charts/controls.js";
import { COLORS, METRICS } from "../charts/metrics.js";
import { swatch } from "../charts/tooltip.js";
import { h, update } from "../dom.js";
import { repeat } from "../repeat.js";
import { changed, isJobId, jobLink, remember, setTitle, setting } from "../route.js";
import * as ui from "../widgets.js";
import { differences } from "./differences.js";

export const MAX_COMPARED = COLORS.length;

const chosenMetric = () => (Object.hasOwn(METRICS, setting("metric")) ? setting("metric") : "loss");

/** A job with its curve, or with the reason that it has none. `before` is what the last poll gave. */
async function fetchEntry(id, before, range, signal) {
  const metric = chosenMetric();
  const query = { metric: metric === "eval_loss" ? "loss" : metric, ...range };
  try {
    const job = await json(`jobs/${id}`, { signal });
    const version = JSON.stringify([metric, range, job.step, job.attempt, job.state]);
    if (before?.version === version && ui.isAtRest(job.state)) return before;
    const { steps, evals } = await json(`jobs/${id}/series`, { query, signal });
    const curve = new Buckets(metric === "eval_loss" ? evals : steps).curve(query.metric);
    return { id, job, curve, version };
  } catch (error) {
    if (error.status !== 404) throw error;
    return { id, missing: error.message };
  }
}

function row({ id, job, curve, missing }, index, ids) {
  const others = ids.filter((other) => other !== id);
  const remove = h("a", { href: changed({ jobs: others.join() }) }, "Remove");
  const cells = missing
    ? h("td.prose", { colspan: 4 }, missing)
    : [
        h(
          "td.name",
          {},
          swatch(COLORS[index]),
          h("a", { href: jobLink(id) }, job.name),
          h("small", {}, id),
        ),
        h("td", {}, ui.badge(job.state)),
        h("td.number", {}, ui.stepOf(job.step, job.steps)),
        h("td.number", {}, METRICS[chosenMetric()].format(curve.y.at(-1))),
      ];
  return h("tr", { "data-key": id }, cells, h("td.number", {}, remove));
}

/** Finds jobs by name, and offers each as a link to the comparison with it. */
function adder(ids, until, showError) {
  const found = h("div.row");
  async function load(signal) {
    const query = { search: input.value.trim(), limit: ids.length + 6 };
    const { items } = await json("summaries", { query, signal });
    const others = items.filter(({ id }) => !ids.includes(id)).slice(0, 6);
    const link = ({ id }) => changed({ jobs: [...ids, id].join() });
    const offers = others.map((job) =>
      h("a.button.offer", { href: link(job), title: job.id, "data-key": job.id }, `+ ${job.name}`),
    );
    update(found, offers.length ? offers : h("span.faint", {}, "No other job matches."));
  }
  const oninput = repeat(load, until, showError);
  const label = { placeholder: "Find a job to add", "aria-label": "Find a job to add" };
  const input = h("input", { type: "search", maxlength: 200, oninput, ...label });
  return h("div.row", {}, input, found);
}

export function compareView(until) {
  setTitle("Compare");
  const given = (setting("jobs") ?? "").split(",").filter(isJobId);
  const ids = [...new Set(given)].slice(0, MAX_COMPARED);
  const [errors, showError] = ui.errorBox();
  const [addErrors, showAddError] = ui.errorBox();
  const full = h("p.faint", {}, `A chart holds up to ${MAX_COMPARED} jobs.`);
  const add = [ids.length < MAX_COMPARED ? adder(ids, until, showAddError) : full, addErrors];
  const title = h("h1", {}, "Compare");
  if (ids.length === 0) {
    return h("div.stack", {}, title, ui.card("Choose jobs to see on one chart", add));
  }

  const [list, specs] = [h("div"), h("div")];
  let entries = [];

  function draw() {
    if (entries.length === 0) return;
    const { label, format, style } = METRICS[chosenMetric()];
    const lines = entries.map(({ job, curve }, index) =>
      job ? { label: job.name, color: COLORS[index], curve, ...style } : null,
    );
    chart.draw({ title: label, format, lines: lines.filter(Boolean), log: controls.log });
    const rows = entries.map((entry, index) => row(entry, index, ids));
    update(list, ui.table(["Job", "State", "Step.number", "Last point.number", ""], rows));
    update(specs, differences(entries.map(({ job }) => job).filter(Boolean)));
  }

  async function load(signal) {
    const fetching = ids.map((id, index) => fetchEntry(id, entries[index], controls.range, signal));
    entries = await Promise.all(fetching);
    draw();
  }

  const reload = repeat(load, until, showError);
  const controls = new Controls({ onStyle: draw, onRange: reload });
  const chart = new Chart(controls, until, "tall");
  const options = Object.entries(METRICS).map(([name, { label }]) => [name, label]);
  const metric = ui.select(options, chosenMetric(), (name) => {
    remember({ metric: name });
    reload();
  });
  controls.element.prepend(h("label", {}, "Metric", metric));
  const cards = [
    chart.element,
    ui.card("Jobs", list, add),
    ui.card("Where the specs differ", specs),
  ];
  return h("div.stack", {}, title, errors, controls.element, cards);
}
