// The panel: all about one job, or a group's results.

// A grid's value such as 1e-3 must not break at its minus.
const LONGEST_UNBROKEN = 16;

const panelHeading = (title) => [h("h2", title), chooser("plain", "panel", "", { title: "Close (Esc)" }, "Close")];

function jobPanelView(panel, nowS, pixels) {
  const { job, alternatives, refused, in_the_way: obstacles } = panel;
  const isTimed = !job.ended_at && alternatives.some((each) => (panel.slot ? each.start : each.end));
  return [
    factsView(whenAndWhy(panel, nowS)),
    curvesView(panel, pixels),
    isTimed && [h("h3", panel.slot ? "Its choices (estimated)" : "What it would take from now on an idle device (estimated)"),
      tableView(CHOICE_COLUMNS, alternatives, nowS)],
    obstacles.length > 0 && [h("h3", "In its way"), factsView(obstacles.map(([why, ids]) => [jobLinks(ids), why]))],
    !job.ended_at && refused.length > 0 && [h("h3", "Not open to it"), factsView(refused.map((each) => [each.place, each.why]))],
    h("h3", "As submitted"),
    factsView([
      ["Command", job.command && h("code.command", job.command)],
      ["Folder", job.directory && h("code", job.directory)],
      ["Grid", pairs(panel.grid)],
      ["Submitted", `${near(seconds(job.submitted_at), nowS)} by ${job.user}`],
      ["Reservation", job.reservation],
      ["Time limit", job.time_limit_s && duration(job.time_limit_s)],
    ]),
  ];
}

const factsView = (facts) => h("dl.facts", facts.map(([label, value]) => (value ? [h("dt", label), h("dd", value)] : null)));

const jobLinks = (ids) => [ids.length > 10 && `${counted(ids.length, "job")}, last `,
  ids.slice(-10).map((id) => h("span.tally", jobLink(id, "")))];

function pairs(values) {
  const entries = Object.entries(values);
  return entries.length > 0 && entries.map(([name, value]) => h("span.tally", h("span.faint", name), ` ${value}`));
}

function whenAndWhy({ job, slot, behind, basis, place, why, metrics }, nowS) {
  const at = (iso) => near(seconds(iso), nowS);
  const range = job.eta_range && `${job.eta_range.map(at).join(" to ")}, 9 times in 10`;
  const grounds = [range, basis && `from ${basis}`].filter(Boolean).join(", ");
  const cause = !slot && ["queued", "held"].includes(job.state) ? "it is held, blocked or too far back to place"
    : !basis && "give --expect, or let a job like it run first";
  const unknown = cause && !job.service ? `unknown: ${cause}` : "unknown";
  const isRunning = STARTED.includes(job.state);
  return [
    ["State", [stateOf(job), isRunning && done(job) && `, ${done(job)} done`, job.reason && `: ${job.reason}`]],
    ...job.warnings.map((each) => ["Warning", h("span.warn", each.text)]),
    ["Behind", behind.length > 0 && jobLinks(behind)],
    ["Should start", slot && (at(slot.start) || "unknown")],
    job.ended_at ? ["Ended", at(job.ended_at)]
      : ["Should end", job.eta ? [at(job.eta), grounds && h("span.faint", ` (${grounds})`)] : unknown],
    ["Deadline", job.deadline && [deadlineCell(job, nowS), job.late_s && `, ${lateness(job)}`]],
    ["Devices", place && [place, settingOf(slot ?? job)].filter(Boolean).join(" at ")],
    ["Why there", why],
    ["Beside", job.beside && jobLink(job.beside, "")],
    ["Used", job.seconds !== null && [duration(job.seconds), energyOf(job), job.attempt > 1 && `attempt ${job.attempt}`].filter(Boolean).join(", ")],
    ["Metrics", pairs(Object.fromEntries(Object.entries(metrics).slice(0, 12)))],
  ];
}

const CHOICE_COLUMNS = [
  ["Device", "name", (slot) => slot.place],
  ["Runs for", "right", (slot) => slot.seconds !== null && duration(slot.seconds)],
  ["Starts", "", (slot, nowS) => near(seconds(slot.start), nowS)],
  ["Ends", "", (slot, nowS) => near(seconds(slot.end), nowS)],
  ["Setting", "right", settingOf],
  ["Energy", "right", (slot) => slot.energy_j !== null && joules(slot.energy_j)],
  ["Late by", "right", (slot) => slot.late_s && h("span.warn", duration(slot.late_s))],
];

function curvesView({ job, curves }, pixels) {
  const figure = (value) => String(Number(value.toPrecision(4)));
  const varying = Object.entries(curves.metrics).filter(([, values]) => new Set(values.filter((each) => each !== null)).size > 1);
  const wide = pixels > 560 ? pixels / 2 : pixels;
  const charts = [
    curveView(isEstimated(job) ? "Power (partly estimated)" : "Power", curves.times_s, curves.power_w, watts, [0], wide),
    curveView("GPU utilisation", curves.times_s, curves.utilization, wholePercent, [0, 1], wide),
    ...varying.map(([name, values]) => curveView(name, curves.times_s, values, figure, [], wide)),
  ].filter(Boolean);
  return charts.length > 0 && h(pixels > 560 ? "div.curves.two" : "div.curves", charts);
}

// Its axis spans the values, and `bounds` too.
function curveView(title, timesS, values, format, bounds, pixels) {
  const known = values.filter((value) => value !== null);
  if (known.length < 2) return null;
  const low = Math.min(...known, ...bounds);
  const span = Math.max(...known, ...bounds) - low || 1;
  const lengthS = timesS.at(-1) - timesS[0];
  const line = values.map((value, place) => (value === null ? ""
    : `${(values[place - 1] ?? null) === null ? "M" : "L"}${((timesS[place] - timesS[0]) / lengthS).toFixed(4)} ${(1 - (value - low) / span).toFixed(4)}`));
  return h("figure",
    h("figcaption.line", h("b.wraps", title), h("span", values.at(-1) === null ? "–" : format(values.at(-1)))),
    h("div.chart",
      h("div.plot",
        [0, 1].map((share) => h("div.grid", { style: `bottom:${percent(share)}` }, h("span", format(low + share * span)))),
        h("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": `${title} over time` },
          h("path", { d: line.join("") }))),
      timeAxis(timesS[0], lengthS, pixels - 70)));
}

function resultsView(results, sort) {
  const { rows, total } = results;
  const own = (values, name) => Object.hasOwn(values, name) && values[name];
  const sorter = (name, label = name) => {
    const isOwn = name === results.sort;
    return chooser("link", "sort", isOwn && sort !== `-${name}` ? `-${name}` : name, { "data-key": `sort ${name}` },
      label, isOwn && h(results.highest_first ? "i.down" : "i.up"));
  };
  const columns = [
    ["Job", results.is_named ? "name" : "bare", (row) => jobLink(row.id, results.is_named ? row.name : "")],
    ["State", "bare", stateOf],
    ...results.keys.map((name) => [sorter(name), rows.some((row) => own(row.grid, name).length > LONGEST_UNBROKEN) ? "value.long" : "value",
      (row) => own(row.grid, name)]),
    ...results.names.map((name) => [sorter(name), "right", (row) => own(row.metrics, name)]),
    [sorter("seconds", "Time"), "right", (row) => row.seconds !== null && duration(row.seconds)],
    [sorter("energy_j", "Energy"), "right", energyOf],
  ];
  return [
    h("p.faint", [
      results.order,
      !results.names.length && "No metrics. They come from the logs that you may read, as in: loss=0.31",
      rows.length < total && `The first ${count(rows.length)} of ${count(total)} jobs.`,
      rows.some(isEstimated) && ESTIMATED,
    ].filter(Boolean).join(" ")),
    h("div.scroll.results", tableView(columns, rows)),
  ];
}
