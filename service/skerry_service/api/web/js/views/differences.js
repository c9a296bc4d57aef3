// The fields in which jobs' specs differ.

import { h } from "../dom.js";

const isSection = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** A spec as pairs of a dotted path and a value's text. */
export function fields(section, prefix = "") {
  return Object.entries(section).flatMap(([key, value]) => {
    if (isSection(value)) return fields(value, `${prefix}${key}.`);
    return [[prefix + key, typeof value === "string" ? value : JSON.stringify(value)]];
  });
}

export function differences(jobs) {
  const specs = jobs.map((job) => new Map(fields(job.spec)));
  const paths = [...new Set(specs.flatMap((spec) => [...spec.keys()]))];
  const differs = (path) => specs.some((spec) => spec.get(path) !== specs[0].get(path));
  const rows = paths
    .filter((path) => path !== "name" && differs(path))
    .map((path) => {
      const cells = specs.map((spec) => h("td.prose", {}, spec.get(path) ?? "–"));
      return h("tr.mono", {}, h("td", {}, path), cells);
    });
  if (rows.length === 0) return h("p.faint", {}, jobs.length > 1 ? "Nowhere." : "Add another job.");
  const heads = ["Field", ...jobs.map((job) => job.name)].map((text) => h("th.prose", {}, text));
  return h(
    "div.scroll",
    {},
    h("table", {}, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, rows)),
  );
}
