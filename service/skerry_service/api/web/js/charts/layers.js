// A chart's lines as uPlot's series, bands and data.
//
// A line is {label, color, curve, shape}. Its shape is "dots", "area" (stacked on the areas before
// it), or by default a smoothed line over a faint band from each bucket's lowest to its highest.
// Dots, and a line that `isExact`, are not smoothed.

import { smoothed } from "./buckets.js";

const MAX_DOTS = 60;
const NO_POINTS = { show: false };

/** Each line's `value` is what it shows at each point, before any stacking. */
export const withValues = (lines, smoothing) =>
  lines.map((line) => {
    const isExact = line.shape === "dots" || line.isExact;
    return { ...line, value: isExact ? line.curve.y : smoothed(line.curve.y, smoothing) };
  });

export function layout(lines) {
  const [series, bands] = [[{}], []];
  for (const { color, shape } of lines) {
    const at = series.length;
    if (shape === "area") {
      series.push({ stroke: color, width: 0, fill: `${color}d0`, points: NO_POINTS });
      if (at > 1) bands.push({ series: [at, at - 1] });
      continue;
    }
    const faint = { stroke: `${color}50`, width: 1, points: NO_POINTS };
    const most = shape === "dots" ? MAX_DOTS : 1; // a line through one point would not show
    const show = (plot, index) => plot.data[index].filter(Number.isFinite).length <= most;
    const points = { show, size: 7, fill: color };
    series.push(faint, faint, { stroke: color, width: 1.75, points, isMain: true });
    bands.push({ series: [at, at + 1], fill: `${color}28` });
  }
  return { series, bands };
}

export function data(lines, log) {
  let floor = null;
  const drawable = (values) => (log ? values.map((value) => (value > 0 ? value : null)) : values);
  const tables = lines.map(({ curve, value, shape }) => {
    if (shape !== "area") return [curve.x, ...[curve.high, curve.low, value].map(drawable)];
    floor = value.map((each, index) => (each ?? 0) + (floor?.[index] ?? 0));
    return [curve.x, floor];
  });
  return uPlot.join(tables);
}
