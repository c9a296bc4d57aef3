// Smoothing, scale and the range of steps, which a view's charts share. The address keeps them.

import { h } from "../dom.js";
import { remember, setting } from "../route.js";

const SMOOTHING = 0.6;

function stepIn(text) {
  const step = Math.round(Number.parseFloat(text));
  return Number.isSafeInteger(step) && step >= 0 ? step : null;
}

export class Controls {
  #onRange;
  #boxes;
  #reset;

  constructor({ onStyle, onRange }) {
    const given = Number.parseFloat(setting("smooth"));
    this.smoothing = given >= 0 && given < 1 ? given : SMOOTHING;
    this.log = setting("log") === "1";
    const readout = h("span.readout", {}, this.smoothing.toFixed(2));
    const slider = h("input", {
      type: "range",
      min: 0,
      max: 0.99,
      step: 0.01,
      value: this.smoothing,
      oninput: () => {
        this.smoothing = slider.valueAsNumber;
        readout.textContent = this.smoothing.toFixed(2);
        onStyle();
      },
      onchange: () => remember({ smooth: slider.value }), // browsers limit how often it may change
    });
    const log = h("input", {
      type: "checkbox",
      checked: this.log,
      onchange: () => {
        this.log = log.checked;
        remember({ log: this.log ? 1 : null });
        onStyle();
      },
    });
    const onchange = () => this.zoom(...this.#boxes.map((box) => stepIn(box.value)));
    this.#onRange = onRange;
    this.#boxes = ["First", "Last"].map((end) =>
      h("input", {
        type: "number",
        min: 0,
        placeholder: end.toLowerCase(),
        "aria-label": `${end} step`,
        onchange,
      }),
    );
    this.#reset = h("button", { onclick: () => this.zoom(null, null) }, "Reset zoom");
    this.element = h(
      "div.row.controls",
      {},
      h("label", {}, "Smoothing", slider, readout),
      h("label", {}, log, "Log scale"),
      h("span.grow"),
      h("span.row.range", {}, "Steps", this.#boxes[0], "to", this.#boxes[1], this.#reset),
    );
    this.#showRange();
  }

  /** Either end may be null, and then follows the job. */
  get range() {
    const [first, last] = [stepIn(setting("first")), stepIn(setting("last"))];
    return last !== null && first > last ? { first: last, last: first } : { first, last };
  }

  zoom(first, last) {
    remember({ first, last });
    this.#showRange();
    this.#onRange();
  }

  #showRange() {
    const { first, last } = this.range;
    this.#boxes[0].value = first ?? "";
    this.#boxes[1].value = last ?? "";
    this.#reset.disabled = first === null && last === null;
  }
}
