// A chart's scales and axes.

import { compact, whole } from "../format.js";

const GRID = { stroke: "#8492a62b", width: 1 };
const WHOLE_STEPS = Array.from({ length: 15 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();

/** Fits the data. uPlot's own would round out to powers of ten, which flattens a loss curve. */
function logRange(_plot, low, high) {
  if (low === null) return [1, 10];
  const margin = Math.max((high / low) ** 0.05, 1.001);
  return [low / margin, high * margin];
}

/** Round numbers, about evenly spaced on a log scale of any span. */
function logTicks(_plot, _axis, low, high) {
  const ratio = (high / low) ** (1 / 5);
  const digits = ratio > 1.6 ? 1 : Math.ceil(1 - Math.log10(ratio - 1));
  const ticks = [0.5, 1.5, 2.5, 3.5, 4.5].map((n) => Number((low * ratio ** n).toPrecision(digits)));
  return [...new Set(ticks)].filter((tick) => tick >= low && tick <= high);
}

function linearRange(fromZero) {
  return (_plot, low, high) => {
    if (low === null || high === 0) return [0, 1];
    return fromZero ? [0, high * 1.1] : uPlot.rangeNum(low, high, 0.05, true);
  };
}

export function scales({ log, fromZero }) {
  const x = { time: false, range: (_plot, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) };
  return { x, y: log ? { distr: 3, range: logRange } : { range: linearRange(fromZero) } };
}

function stepLabels(_plot, ticks) {
  const short = ticks.map(compact);
  return ticks.every((tick) => Number(tick.toPrecision(3)) === tick) ? short : ticks.map(whole);
}

export function axes({ log, format }, element) {
  const shared = {
    font: `11px ${getComputedStyle(document.body).fontFamily}`,
    stroke: () => getComputedStyle(element).color,
    grid: GRID,
    ticks: { show: false },
  };
  const y = {
    values: (_plot, ticks) => ticks.map(format),
    size: (_plot, labels) => 14 + 6.5 * Math.max(4, ...(labels ?? []).map((text) => text.length)),
    space: 32,
    ...(log && { splits: logTicks, filter: (_plot, ticks) => ticks }),
  };
  const x = { size: 24, space: 64, incrs: WHOLE_STEPS, values: stepLabels };
  return [x, y].map((axis) => ({ ...shared, ...axis }));
}
