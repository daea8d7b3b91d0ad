// A line over the last minutes, or over as much of them as the page has seen.

export const SPAN_S = 300;
const LEAST_SPAN_S = 30;
const MARGIN = { left: 42, right: 4, top: 8, bottom: 20 };

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// The least round number that is no less than `value`.
export function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 10)));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => factor * unit >= value);
}

// `points` are [age in seconds, value], oldest first. A null value leaves a gap.
export function drawChart(svg, points, top, label) {
  const { width, height } = svg.getBoundingClientRect();
  const right = width - MARGIN.right;
  const floor = height - MARGIN.bottom;
  const span = Math.max(LEAST_SPAN_S, points[0]?.[0] ?? 0);
  const x = (age) => right - (age / span) * (right - MARGIN.left);
  const y = (value) => floor - (value / top) * (floor - MARGIN.top);

  const runs = [[]];
  for (const [age, value] of points) {
    if (value === null) runs.push([]);
    else runs.at(-1).push([x(age), y(value)]);
  }
  svg.replaceChildren(
    ...[0, top / 2, top].flatMap((value) => [
      shape("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
    ]),
    shape("text", { x: MARGIN.left, y: height - 3 }, `${Math.round(span)} s ago`),
    shape("text", { x: right, y: height - 3, "text-anchor": "end" }, "now"),
    ...runs.filter((run) => run.length).flatMap((run) => [
      shape("polygon", { points: [[run[0][0], floor], ...run, [run.at(-1)[0], floor]].join(" ") }),
      shape("polyline", { points: [run[0], ...run].join(" ") }),
    ]),
  );
}
