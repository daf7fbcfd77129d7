// The plan's timeline: a row for each device, and a bar for each job, from now on.

const HORIZONS_S = { fit: null, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400 };
const BARS_IN_A_FITTED_ROW = 12;
const BAR_KINDS = { running: "running", planned: "planned", late: "late", endless: "end unknown" };

function planView(plan, nodes, reservations, horizon, pixels) {
  const nowS = seconds(plan.at);
  const lanes = new Map(nodes.flatMap((node) => node.devices.map((device) => {
    const name = nodes.length > 1 ? `${node.name}/${device.label}` : device.label;
    return [device.id, { name, type: device.type, slots: [], reserved: reservations.filter((each) => each.devices.includes(device.id)) }];
  })));
  for (const slot of plan.slots) {
    const timed = { ...slot, startS: Math.max(seconds(slot.start), nowS), endS: seconds(slot.end) };
    for (const id of slot.devices) lanes.get(id)?.slots.push(timed);
  }
  const rows = [...lanes.values()];
  const leftOut = plan.left_out > 0 ? `${counted(plan.left_out, "job")} held, blocked or too far back to place.` : "";
  if (!rows.some((lane) => lane.slots.length)) return notice(`Nothing is running or planned. ${leftOut}`);
  const lengthS = HORIZONS_S[horizon] ?? fittedLengthS(rows, nowS);
  const kinds = new Set(rows.flatMap((lane) => lane.slots.map(kindOf)));
  return [
    h("div.scroll.timeline",
      h("div.lane.top", h("span.faint", "now"), timeAxis(nowS, lengthS, pixels * 0.75)),
      rows.map((lane) => laneView(lane, nowS, lengthS))),
    h("p.keys",
      Object.entries(BAR_KINDS).filter(([kind]) => kinds.has(kind)).map((each) => key(...each)),
      rows.some((lane) => lane.reserved.length) && key("reserved", "reserved"),
      rows.some((lane) => lane.slots.some((slot) => slot.deadline)) && h("span", "▾ deadline"),
      h("span", `Times are estimates. ${leftOut}`)),
  ];
}

// Long enough for all of a short plan, and for the front of a long one.
function fittedLengthS(lanes, nowS) {
  const front = lanes.flatMap((lane) => lane.slots.slice(0, BARS_IN_A_FITTED_ROW));
  const lastS = front.reduce((most, slot) => Math.max(most, slot.endS ?? slot.startS), nowS + 60);
  return (lastS - nowS) * (front.some((slot) => slot.endS === null) ? 1.2 : 1.02);
}

function kindOf(slot) {
  if (slot.deadline && (slot.endS ?? slot.startS) > seconds(slot.deadline)) return "late";
  if (slot.endS === null) return "endless";
  return ["queued", "suspended"].includes(slot.state) ? "planned" : "running";
}

function laneView(lane, nowS, lengthS) {
  const share = (atS) => (atS - nowS) / lengthS;
  const sharing = lane.slots.filter((slot) => slot.beside !== null);
  const bars = lane.slots.filter((slot) => share(slot.startS) < 1).map((slot) => {
    const left = share(slot.startS);
    const right = slot.endS === null ? 1 : Math.min(share(slot.endS), 1);
    const half = sharing.length > 1 && sharing.includes(slot) ? ["upper", "lower"][sharing.indexOf(slot) % 2] : "";
    const attributes = { style: `left:${percent(left)};width:${percent(right - left)}`, title: tooltipOf(slot, nowS) };
    return chooser(`bar.${kindOf(slot)}.${half}`, "job", slot.job, attributes,
      h("span", `${slot.job} `), h("span.ending", h("bdi", slot.name)));
  });
  const deadlines = lane.slots.filter((slot) => slot.deadline && share(seconds(slot.deadline)) < 1).map((slot) =>
    h(kindOf(slot) === "late" ? "span.due.bad" : "span.due", "▾", {
      style: `left:${percent(share(seconds(slot.deadline)))}`,
      title: `${slot.job} ${slot.name} is due ${near(seconds(slot.deadline), nowS)}`,
    }));
  const reserved = lane.reserved.filter((each) => share(seconds(each.starts_at)) < 1).map((each) => {
    const left = Math.max(share(seconds(each.starts_at)), 0);
    const width = Math.min(share(seconds(each.ends_at)), 1) - left;
    return h("span.band.reserved", { style: `left:${percent(left)};width:${percent(width)}`, title: `reserved: ${each.name}` });
  });
  return h(sharing.length > 1 ? "div.lane.shared" : "div.lane",
    h("span.cut", { title: `${lane.name} · ${lane.type}` }, lane.name, " ", h("span.faint", lane.type)),
    h("div.track", reserved, bars, deadlines));
}

function tooltipOf(slot, nowS) {
  return [
    `${slot.job} ${slot.name}`,
    `${near(seconds(slot.start), nowS)} to ${near(slot.endS, nowS) || "an unknown end"}`,
    slot.limit_w && `at ${watts(slot.limit_w)}`,
    slot.deadline && `due ${near(seconds(slot.deadline), nowS)}`,
  ].filter(Boolean).join(" · ");
}
