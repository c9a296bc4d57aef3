// One job's page: its heading, and one of its tabs.

import { Controls } from "../charts/controls.js";
import { h, update } from "../dom.js";
import { throttled } from "../repeat.js";
import { jobLink, setTitle } from "../route.js";
import { empty, errorBox } from "../widgets.js";
import { actions } from "./actions.js";
import { Feed } from "./feed.js";
import { filesTab } from "./files.js";
import { heading, notices, tiles } from "./heading.js";
import { logsTab } from "./logs.js";
import { overviewTab } from "./overview.js";
import { specTab } from "./spec.js";

const REDRAW_MS = 500;
const IDLE_REDRAW_MS = 10_000; // for "5 min ago" and the timeline's end
const TABS = {
  "": ["Overview", overviewTab],
  logs: ["Logs", logsTab],
  spec: ["Spec", specTab],
  files: ["Downloads", filesTab],
};

function tabBar(id, chosen) {
  const links = Object.entries(TABS).map(([name, [label]]) =>
    h("a", { href: jobLink(id, name), "aria-current": name === chosen && "page" }, label),
  );
  return h("nav.tabs", { "aria-label": "Job" }, links);
}

export function jobView(id, given, until) {
  setTitle(id);
  const name = Object.hasOwn(TABS, given) ? given : "";
  const [errors, showError] = errorBox();
  const [actionErrors, showActionError] = errorBox();
  const [top, loading] = [h("div.stack"), empty("Loading…")];
  const view = h("div.stack", {}, errors, loading);
  let tab;

  function draw() {
    const { job, overview } = feed;
    if (!overview) return;
    if (!tab) {
      tab = TABS[name][1]({ id, feed, controls, until });
      const bar = h("div.row.bar", {}, tabBar(id, name), name === "" && controls.element);
      loading.replaceWith(top, actionErrors, bar, tab.element);
    }
    setTitle(`${job.name} · ${job.state}`);
    update(top, heading(job, buttons()), notices(job), tiles(job, overview));
    tab.draw();
  }

  function onError(error) {
    showError(error);
    if (error && !error.isPassing) loading.replaceChildren(h("a", { href: "#/" }, "See all jobs."));
  }

  const onChange = throttled(draw, REDRAW_MS, until);
  const controls = new Controls({ onStyle: draw, onRange: () => feed.reload() });
  const feed = new Feed(id, () => controls.range, until, { onChange, onError });
  const buttons = actions(id, feed, draw, showActionError);
  const timer = setInterval(() => document.hidden || onChange(), IDLE_REDRAW_MS);
  until.addEventListener("abort", () => clearInterval(timer));
  return view;
}
