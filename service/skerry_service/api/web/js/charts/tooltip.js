// What a chart says in words: under the cursor, and as a whole for those who cannot see it.

import { h } from "../dom.js";
import { counted, whole } from "../format.js";

export const swatch = (color) => h("i.swatch", { style: `--color: ${color}` });

function nearest(steps, step) {
  const after = steps.findIndex((each) => each >= step);
  if (after < 0) return steps.length - 1;
  return after > 0 && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
}

export function tooltip({ lines, format }, step) {
  const rows = lines.map(({ label, color, curve, value, shape }) => {
    const at = nearest(curve.x, step);
    if (at < 0) return null;
    const { x, y, low, high, count } = curve;
    const notes = [
      x[at] !== step && `step ${whole(x[at])}`,
      count[at] > 1 && `${format(low[at])} to ${format(high[at])} in ${counted(count[at], "step")}`,
      count[at] === 1 &&
        shape !== "area" &&
        format(value[at]) !== format(y[at]) &&
        `raw ${format(y[at])}`,
    ];
    return [
      h("span.label", {}, swatch(color), label),
      h("b", {}, y[at] === null ? "not finite" : format(value[at])),
      h("span.faint", {}, notes.filter(Boolean).join(", ")),
    ];
  });
  return [h("strong", {}, `Step ${whole(step)}`), rows];
}

export function summary({ title, lines, format }) {
  const parts = lines.map(({ label, curve: { x, high } }) => {
    const highest = high.filter((value) => value !== null);
    if (highest.length === 0) return `${label}: none.`;
    const span = `from step ${whole(x[0])} to ${whole(x.at(-1))}`;
    return `${label}: ${counted(x.length, "point")} ${span}, highest ${format(Math.max(...highest))}.`;
  });
  return [`${title}.`, ...parts].join(" ");
}
