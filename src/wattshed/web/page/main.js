// What the reader has chosen, what the server last said, and keeping the page in step with both.

const TOKEN = new URLSearchParams(location.search).get("token") ?? "";
const DEFAULTS = { node: "", job: "", horizon: "fit", period: "1h", whose: "all" };
const PATIENCE_MS = 15000;
// A tab that is out of sight asks only for the board, for its title.
const HIDDEN_EVERY_MS = 60000;

const heard = { board: JSON.parse(byId("first").textContent), plan: null, past: null, log: null };
const VERSION = heard.board.version;
let chosen = readChoices();
let serverFault = null;
let pointed = null;

// Choices live in the address, so that a reload or a bookmark keeps them.
function readChoices() {
  const given = { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  if (!/^[0-9]{1,18}$/.test(given.job)) given.job = "";
  if (!PERIODS.includes(given.period)) given.period = DEFAULTS.period;
  if (!Object.hasOwn(HORIZONS_S, given.horizon)) given.horizon = DEFAULTS.horizon;
  return given;
}

function choose(field, value) {
  const changed = Object.entries({ ...chosen, [field]: value }).filter(([name, each]) => each !== DEFAULTS[name]);
  history.replaceState(null, "", `#${new URLSearchParams(changed)}`);
  followChoices();
}

function followChoices() {
  const before = chosen;
  chosen = readChoices();
  for (const [field, name] of [["job", "log"], ["period", "past"], ["whose", "board"]]) {
    if (chosen[field] === before[field]) continue;
    if (name !== "board") heard[name] = null;
    sources[name].ask();
  }
  drawAll();
}

// Asks for `address()` again and again, one request at a time. A null address asks nothing.
function source(name, address, everyMs, draw) {
  let timer;
  let turn = 0;
  async function ask() {
    clearTimeout(timer);
    const own = ++turn;
    const wanted = (name === "board" || !document.hidden) && address();
    const answer = wanted && (await fetchJson(wanted));
    if (own !== turn) return;
    timer = setTimeout(ask, document.hidden ? HIDDEN_EVERY_MS : everyMs(answer));
    if (answer) heard[name] = { ...answer, value: answer.value ?? heard[name]?.value ?? null };
    if (wanted) draw();
  }
  return { ask };
}

async function fetchJson(address) {
  try {
    const response = await fetch(address, {
      headers: { Authorization: `Bearer ${TOKEN}` },
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    serverFault = response.status === 401 ? "the token has changed. Open the address that wattshed web printed." : null;
    return response.ok ? await response.json() : null;
  } catch {
    serverFault = "the server does not answer. Is wattshed web still running?";
    return null;
  }
}

const sources = {
  board: source("board", () => `data/board${chosen.whose === "mine" ? "?mine" : ""}`, () => 2000, drawBoard),
  plan: source("plan", () => "data/plan", (answer) => (answer?.value && !answer.fault ? 5000 : 2000), drawPlan),
  past: source("past", () => `data/past?period=${chosen.period}`,
    (answer) => (answer?.value?.complete && !answer.fault ? 10000 : 2000), drawPast),
  log: source("log", () => chosen.job && `data/log?job=${chosen.job}`, () => 1000, drawLog),
};

function chosenNodes() {
  const nodes = heard.board.value?.nodes ?? [];
  const own = nodes.filter((node) => node.name === chosen.node);
  return own.length ? own : nodes;
}

const awaited = (answer) => notice(answer?.fault ? sentence(answer.fault) : "Asking the daemon…");

function drawStatus() {
  const { value: board, user } = heard.board;
  const fault = serverFault ?? heard.board.fault;
  const at = board && near(seconds(board.at), Date.now() / 1000);
  document.body.classList.toggle("stale", Boolean(fault));
  byId("banner").hidden = !fault;
  show(byId("banner"), fault && `${sentence(fault)} ${board ? `What is below is from ${at}.` : ""} Retrying.`);
  show(byId("pulse"), h("i.dot"), [fault ? "offline" : "live", at, `as ${user}`].filter(Boolean).join(" · "));
  const risks = board?.at_risk.length ? `${count(board.at_risk.length)} at risk · ` : "";
  document.title = `${fault ? "offline · " : board ? `${risks}${count(board.jobs_running)} running · ` : ""}wattshed`;
}

function drawBoard() {
  if (heard.board.version !== VERSION) location.reload();
  drawStatus();
  const board = heard.board.value;
  if (!board) return show(byId("devices"), awaited(heard.board));
  const node = board.nodes.some((each) => each.name === chosen.node) ? chosen.node : "";
  const picker = byId("node");
  show(picker, h("option", { value: "" }, `All ${count(board.nodes.length)} nodes`),
    board.nodes.map(({ name }) => h("option", { value: name }, name)));
  if (picker.value !== node) picker.value = node;
  picker.hidden = board.nodes.length < 2;
  byId("risks-section").hidden = !board.at_risk.length;
  show(byId("totals"), totalsView(board));
  show(byId("risks"), risksView(board));
  show(byId("devices"), devicesView(chosenNodes(), board.jobs));
  const user = chosen.whose === "mine" && heard.board.user;
  show(byId("jobs"), jobsView(board, { node, user, search: byId("search").value }));
  drawLog();
}

function drawPlan() {
  const [plan, target] = [heard.plan?.value, byId("plan")];
  show(target, plan ? planView(plan, chosenNodes(), chosen.horizon, target.clientWidth) : awaited(heard.plan));
}

function drawPast() {
  const [past, target] = [heard.past?.value, byId("power")];
  show(target, past ? powerView(past, pointed, target.clientWidth) : awaited(heard.past));
  show(byId("energy"), past ? energyView(past, chosen.period) : awaited(heard.past));
}

function drawLog() {
  byId("drawer").hidden = !chosen.job;
  if (!chosen.job) return;
  const job = heard.board.value?.jobs.find((each) => String(each.id) === chosen.job);
  show(byId("log-heading"), logHeadingView(chosen.job, job));
  showLog(byId("log"), heard.log);
}

function drawAll() {
  const buttons = (field, values) => values.map((value) =>
    chooser("", field, value, { "aria-pressed": value === chosen[field] }, value));
  show(byId("horizons"), buttons("horizon", Object.keys(HORIZONS_S)));
  show(byId("periods"), buttons("period", PERIODS));
  show(byId("whose"), buttons("whose", ["all", "mine"]));
  drawBoard();
  drawPlan();
  drawPast();
}

function point(event) {
  const box = event.type === "pointermove" && event.target.closest(".plot")?.getBoundingClientRect();
  pointed = box ? Math.max((event.clientX - box.left) / box.width, 0) : null;
  drawPast();
}

const askAll = () => Object.values(sources).forEach((each) => each.ask());

addEventListener("click", (event) => {
  const button = event.target.closest("[data-field]");
  if (button) choose(button.dataset.field, button.dataset.value);
});
addEventListener("keydown", (event) => event.key === "Escape" && choose("job", ""));
addEventListener("hashchange", followChoices);
addEventListener("resize", drawAll);
document.addEventListener("visibilitychange", () => document.hidden || askAll());
byId("node").addEventListener("change", (event) => choose("node", event.target.value));
byId("search").addEventListener("input", drawBoard);
byId("power").addEventListener("pointermove", point);
byId("power").addEventListener("pointerleave", point);
drawAll();
askAll();
