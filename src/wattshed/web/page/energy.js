// Power over time, stacked by who drew it, and energy by user.

const PERIODS = ["1h", "6h", "24h", "7d"];
const LAYER_KINDS = { "idle cards": "idle", outsiders: "outsiders", "jobs, GPU": "running", "jobs, CPU": "cpus" };

// `pointed` is how far across the plot the pointer is, from 0 to 1, or null.
function powerView({ power, complete }, pointed, pixels) {
  const { start_s: startS, step_s: stepS, layers } = power;
  if (!layers.length) return notice(complete ? "Nothing has been recorded in this period yet." : "Reading the past…");
  const steps = layers[0].power_w.length;
  let totalsW = new Array(steps).fill(0);
  const tops = layers.map((layer) => (totalsW = totalsW.map((below, step) => below + layer.power_w[step])));
  const gridW = roundStep(Math.max(...totalsW) / 4);
  const lines = Math.ceil(Math.max(...totalsW) / gridW);
  const areas = layers.map((layer, place) => h(`path.${LAYER_KINDS[layer.name]}`, {
    d: `M0 0${tops[place].map((topW, step) => `V${-topW.toFixed(2)}H${step + 1}`).join("")}V0Z`,
  }));
  const step = Math.min(Math.floor((pointed ?? 1) * steps), steps - 1);
  const atS = startS + step * stepS;
  return [
    h("div.chart",
      h("div.plot",
        Array.from({ length: lines + 1 }, (_, line) =>
          h("div.grid", { style: `bottom:${percent(line / lines)}` }, h("span", watts(line * gridW)))),
        h("svg", { viewBox: `0 ${-lines * gridW} ${steps} ${lines * gridW}`, preserveAspectRatio: "none",
          role: "img", "aria-label": "Power over time" }, areas.reverse()),
        pointed !== null && h("div.cursor", { style: `left:${percent((step + 0.5) / steps)}` })),
      timeAxis(startS, steps * stepS, pixels - 60)),
    h("p.keys",
      h("b", near(atS, startS + steps * stepS)),
      totalsW[step] ? layers.map((layer) => key(LAYER_KINDS[layer.name], `${layer.name} ${watts(layer.power_w[step])}`))
        : h("span", "nothing recorded"),
      !complete && h("span", "Reading further back…")),
    h("p.faint", `Means over ${duration(stepS)}, for all nodes. CPU power is apportioned or estimated. This is not wall power.`),
  ];
}

function roundStep(least) {
  const decade = 10 ** Math.floor(Math.log10(least));
  return decade * [1, 2, 5, 10].find((factor) => factor * decade >= least);
}

function energyView({ users, complete }, period) {
  if (!users.length) return notice(complete ? "Nothing has been used in this period yet." : "Reading the past…");
  const mostJ = Math.max(...users.map((row) => row.energy_j ?? 0)) || 1;
  const rows = users.map((row) => h("tr",
    h(row.gpu_s === null ? "td.name.faint" : "td.name", { title: row.name }, row.name),
    h("td.share", meter((row.energy_j ?? 0) / mostJ, row.gpu_s === null ? LAYER_KINDS[row.name] : "")),
    h("td.right", { title: row.source }, row.source === "estimated" ? "~" : "", wattHours(row.energy_j)),
    h("td.right", hours(row.gpu_s)),
    h("td.right", hours(row.idle_gpu_s ?? null))));
  const header = h("tr", h("th", "User"), h("th"), h("th.right", "Energy"), h("th.right", "GPU-hours"),
    h("th.right", "Held idle"));
  const estimated = users.some((row) => row.source === "estimated");
  return [
    h("div.scroll.users", h("table", h("thead", header), h("tbody", rows))),
    h("p.faint", complete ? `The last ${period}.` : `Part of the last ${period}, so far.`,
      estimated && ` ${ESTIMATED}`),
  ];
}
