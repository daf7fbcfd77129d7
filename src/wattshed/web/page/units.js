// Quantities as the command line writes them, and times in the browser's own zone.

const seconds = (iso) => (iso ? Date.parse(iso) / 1000 : null);
const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const sentence = (text) => text[0].toUpperCase() + text.slice(1);

function scaled(value, units) {
  if (value === null) return "–";
  let power = 0;
  for (; Math.abs(value) >= 999.5 && power < units.length - 1; power++) value /= 1000;
  return `${Number(value < 0.1 ? value.toFixed(2) : value.toPrecision(3))} ${units[power]}`;
}

const watts = (powerW) => scaled(powerW, ["W", "kW", "MW"]);
const joules = (energyJ) => scaled(energyJ, ["J", "kJ", "MJ", "GJ"]);
const settingOf = (slot) => (slot.clock_ceiling_mhz ? `${slot.clock_ceiling_mhz} MHz` : slot.limit_w && watts(slot.limit_w));
const hours = (lengthS) => lengthS !== null && (lengthS / 3600).toFixed(lengthS < 36000 ? 2 : 0);
const wholePercent = (share) => (share === null ? "" : `${Math.round(share * 100)}%`);
const wattHours = (energyJ) => (energyJ < 360 ? joules(energyJ) : scaled(energyJ / 3600, ["Wh", "kWh", "MWh"]));

function duration(lengthS) {
  for (const [largeS, large, smallS, small] of [[86400, "d", 3600, "h"], [3600, "h", 60, "m"], [60, "m", 1, "s"]]) {
    if (Math.round(lengthS) < largeS) continue;
    const smalls = Math.round(lengthS / smallS);
    const rest = smalls % (largeS / smallS);
    const whole = `${Math.floor(smalls / (largeS / smallS))}${large}`;
    return rest ? `${whole}${String(rest).padStart(2, "0")}${small}` : whole;
  }
  return `${Math.round(lengthS)}s`;
}

function clock(atS, withSeconds = false) {
  return new Date(atS * 1000).toTimeString().slice(0, withSeconds ? 8 : 5);
}

const day = (atS) => new Date(atS * 1000).toDateString();

// As little of a time as tells it apart, seen from now.
function near(atS, nowS) {
  if (atS === null) return "";
  if (day(atS) === day(nowS)) return clock(atS, Math.abs(atS - nowS) < 600);
  const date = Math.abs(atS - nowS) < 6 * 86400 ? day(atS).slice(0, 3) : day(atS).slice(4, 10);
  return `${date} ${clock(atS)}`;
}

const TICK_STEPS_S = [10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200].concat(
  [1, 2, 7, 14, 30, 90, 365, 1825].map((days) => days * 86400),
);

// Labels at round local times, as many as fit in so many pixels.
function timeAxis(startS, lengthS, pixels) {
  const most = Math.max(pixels / 85, 2);
  const stepS = TICK_STEPS_S.find((each) => lengthS / each <= most) ?? lengthS;
  const offsetS = new Date(startS * 1000).getTimezoneOffset() * 60;
  const labels = [];
  const firstS = Math.ceil((startS - offsetS) / stepS) * stepS + offsetS;
  for (let atS = firstS; atS < startS + lengthS * (1 - 50 / pixels); atS += stepS) {
    // Across a change to summer time, a day's tick is an hour off midnight.
    const isDay = stepS >= 86400 || clock(atS, true) === "00:00:00";
    const text = isDay ? day(atS + 3600).slice(4, 10) : clock(atS, stepS < 60);
    labels.push(h("span", { style: `left:${percent((atS - startS) / lengthS)}` }, text));
  }
  return h("div.axis", labels);
}
