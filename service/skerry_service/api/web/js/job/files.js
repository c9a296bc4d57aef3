// Downloads: a job's metrics, its traces and its model.

import { json, request, save } from "../api.js";
import { h, update } from "../dom.js";
import { bytes } from "../format.js";
import { card, errorBox, table } from "../widgets.js";

// A link cannot send the token, so a file passes through the browser's memory.
const MAX_BYTES = 2e9;

export function filesTab({ id, feed, until }) {
  const [errors, showError] = errorBox();
  const [listErrors, showListError] = errorBox();
  const list = h("div.stack", {}, "Loading…");
  const command = h("code", {}, `skerry download ${id}`);

  function button(text, path, name) {
    async function onclick({ target }) {
      if (target.ariaBusy) return;
      target.ariaBusy = "true";
      try {
        save(await (await request(`jobs/${id}/${path}`)).blob(), name);
        showError(null);
      } catch (error) {
        showError(error);
      }
      target.ariaBusy = null;
    }
    return h("button", { onclick, title: name }, text);
  }

  function row({ path, size }) {
    const route = `artifacts/${path.split("/").map(encodeURIComponent).join("/")}`;
    const action =
      size > MAX_BYTES
        ? "Too large for a browser"
        : button("Download", route, path.split("/").at(-1));
    const cells = [
      h("td.mono.prose", {}, path),
      h("td.number", {}, bytes(size)),
      h("td.number", {}, action),
    ];
    return h("tr", { "data-key": path }, cells);
  }

  async function load(signal) {
    const { items } = await json(`jobs/${id}/artifacts`, { query: { limit: 10_000 }, signal });
    const none = "The model is here once the job has succeeded, and a trace once its step is over.";
    const hint = h("p.faint", {}, items.length ? [command, " fetches them all."] : none);
    update(list, hint, items.length > 0 && table(["File", "Size.number", ""], items.map(row)));
  }

  const metrics = h(
    "div.row",
    {},
    button("CSV", "metrics.csv", `${id}.csv`),
    button("TensorBoard events", "metrics.tfevents", `events.out.tfevents.${id}`),
    h("span.faint", {}, "Every step, with nothing thinned."),
  );
  if (!feed.overview.may_read) return { element: card("Metrics", errors, metrics), draw() {} };
  const { check } = feed.poll(load, until, showListError);
  const cards = [card("Metrics", metrics), card("Model and traces", listErrors, list)];
  return { element: h("div.stack", {}, errors, cards), draw: check };
}
