// A job's states over time, with its checkpoints and recoveries, and the same as a list.

import { h } from "../dom.js";
import { counted, duration, moment, secondsBetween, whole } from "../format.js";
import { badge, isAtRest, table } from "../widgets.js";

function describe({ type, step, text }) {
  if (type === "checkpoint") return `Saved step ${whole(step)}.`;
  if (type !== "recovery") return text;
  return `${text.replace(/\.?$/, ".")} The job goes on from step ${whole(step)}.`;
}

function track(milestones, states) {
  const start = milestones[0].time;
  const end = isAtRest(states.at(-1).state) ? milestones.at(-1).time : Date.now();
  const span =
    Math.max(secondsBetween(start, end), secondsBetween(start, milestones.at(-1).time)) || 1;
  const at = (time) => (100 * secondsBetween(start, time)) / span;
  const bands = states.map(({ state, time, seq }, index) => {
    const until = states[index + 1]?.time ?? end;
    return h("i.band", {
      "data-key": seq,
      "data-state": state,
      title: `${state} for ${duration(secondsBetween(time, until))}`,
      style: `left: ${at(time)}%; width: ${Math.max(0, at(until) - at(time))}%`,
    });
  });
  const marks = milestones
    .filter(({ type }) => type === "checkpoint" || type === "recovery")
    .map((each) =>
      h(`i.pin.${each.type}`, {
        "data-key": each.seq,
        title: `${moment(each.time)}: ${describe(each)}`,
        style: `left: ${at(each.time)}%`,
      }),
    );
  const ends = [moment(start), `${duration(span)} in all`, moment(end)].map((text) =>
    h("span", {}, text),
  );
  return [h("div.track", { "aria-hidden": "true" }, bands, marks), h("div.ends", {}, ends)];
}

const row = (each) =>
  h(
    "tr",
    { "data-key": each.seq },
    h("td.tight.faint", {}, moment(each.time)),
    h(
      "td.tight",
      {},
      badge(each.state ?? each.type),
      Number.isInteger(each.rank) && ` rank ${each.rank}`,
    ),
    h("td.tight.number", {}, whole(each.step)),
    h("td.prose", {}, describe(each)),
  );

const ofType = (milestones, type) => milestones.filter((each) => each.type === type);

export function timeline({ milestones }) {
  const states = ofType(milestones, "state");
  const [saved, recovered] = ["checkpoint", "recovery"].map((type) => ofType(milestones, type));
  const keys = [...new Set(states.map(({ state }) => state))].map((state) =>
    h("span", {}, h("i.swatch", { "data-state": state }), state),
  );
  if (saved.length)
    keys.push(
      h("span", {}, h("i.pin.checkpoint"), `checkpoint, last at step ${whole(saved.at(-1).step)}`),
    );
  if (recovered.length) keys.push(h("span", {}, h("i.pin.recovery"), "recovery"));
  return [
    h("header", {}, h("h2", {}, "Timeline"), h("div.legend", {}, keys)),
    track(milestones, states),
  ];
}

export function milestoneList({ milestones, earlier_milestones: earlier }) {
  return [
    table(["Time", "Event", "Step.number", ""], milestones.toReversed().map(row)),
    earlier > 0 && h("p.faint", {}, `${counted(earlier, "earlier event")} left out.`),
  ];
}
