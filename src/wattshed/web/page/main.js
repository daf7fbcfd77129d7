// What the reader has chosen, what the server last said, and keeping the page in step with both.

const TOKEN = new URLSearchParams(location.search).get("token") ?? "";
const DEFAULTS = {
  node: "", horizon: "fit", period: "1h", search: "", user: "", kind: "", page: "1", job: "", group: "", sort: "",
};
// What else a choice undoes.
const UNDOES = { node: ["page"], search: ["page"], user: ["page"], kind: ["page"], group: ["job", "sort"], panel: ["job", "group", "sort"] };
const TIMEOUT_MS = 15000;
// A tab that is out of sight asks only for the board, for its title.
const HIDDEN_EVERY_MS = 60000;

const answers = { board: JSON.parse(byId("first").textContent) };
const VERSION = answers.board.version;
let chosen = readChoices();
let serverFault = null;
let pointed = null;
let lastField = null;
let panelOpener = null;

// Choices live in the address, so that a reload or a bookmark keeps them, and Back undoes one.
function readChoices() {
  const given = { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  for (const field of ["job", "page"]) if (!/^[1-9][0-9]{0,14}$/.test(given[field])) given[field] = DEFAULTS[field];
  if (!KINDS.includes(given.kind)) given.kind = DEFAULTS.kind;
  if (!PERIODS.includes(given.period)) given.period = DEFAULTS.period;
  if (!Object.hasOwn(HORIZONS_S, given.horizon)) given.horizon = DEFAULTS.horizon;
  return given;
}

function choose(field, value) {
  const wanted = { ...chosen, [field]: value };
  for (const other of UNDOES[field] ?? []) wanted[other] = DEFAULTS[other];
  const fields = Object.keys(DEFAULTS);
  if (fields.every((name) => wanted[name] === chosen[name])) return;
  const changed = fields.filter((name) => wanted[name] !== DEFAULTS[name]).map((name) => [name, wanted[name]]);
  const isTyping = field === "search" && lastField === field;
  history[isTyping ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(changed)}`);
  followChoices();
  lastField = field;
}

function followChoices() {
  const before = chosen;
  [chosen, lastField] = [readChoices(), null];
  for (const [field, names] of [["job", ["job", "log"]], ["group", ["results"]], ["period", ["past"]]]) {
    if (chosen[field] !== before[field]) names.forEach((name) => delete answers[name]);
  }
  const [wasOpen, isOpen] = [before, chosen].map((each) => each.job || each.group);
  if (isOpen && !wasOpen) panelOpener = [meaningOf(document.activeElement), document.activeElement.closest("[id]")];
  Object.values(sources).forEach((each) => each.follow());
  drawAll();
  if (isOpen && isOpen !== wasOpen) byId("panel").focus();
  if (wasOpen && !isOpen && panelOpener?.[0]) refocus(...panelOpener);
}

// Asks for `address()` again and again, one request at a time. With no address, it asks nothing.
function source(name, address, everyMs, draw) {
  let timer, asked;
  let turn = 0;
  async function ask() {
    clearTimeout(timer);
    const own = ++turn;
    asked = address();
    const wanted = (name === "board" || !document.hidden) && asked;
    const answer = wanted && (await fetchJson(wanted));
    if (own !== turn) return;
    timer = setTimeout(ask, document.hidden ? HIDDEN_EVERY_MS : everyMs(answer));
    if (answer) answers[name] = { ...answer, value: answer.value ?? answers[name]?.value ?? null };
    if (answer?.value) answers[name].address = wanted;
    if (wanted) draw();
  }
  // It waits for a pause in the typing.
  function follow() {
    if (address() === asked) return;
    clearTimeout(timer);
    [asked, turn] = [null, turn + 1];
    timer = setTimeout(ask, document.activeElement === byId("search") ? 150 : 0);
  }
  return { ask, follow, isCurrent: () => answers[name]?.address === address() };
}

async function fetchJson(address) {
  try {
    const response = await fetch(address, {
      headers: { Authorization: `Bearer ${TOKEN}` },
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    // The server has been started again, under a new name. Nothing more is asked meanwhile.
    if (response.status === 421) await new Promise(() => location.reload());
    serverFault = response.status === 401 ? "the token has changed. Open the address that wattshed web printed." : null;
    return response.ok ? await response.json() : null;
  } catch {
    serverFault = "the server does not answer. Is wattshed web still running?";
    return null;
  }
}

const addressOf = (route, ...fields) => `data/${route}?${new URLSearchParams(fields.map((name) => [name, chosen[name]]))}`;

const sources = {
  board: source("board", () => "data/board", () => 2000, drawBoard),
  jobs: source("jobs", () => addressOf("jobs", "search", "user", "node", "kind", "page"), () => 2000, drawJobs),
  job: source("job", () => chosen.job && addressOf("job", "job"), () => 2000, drawPanel),
  results: source("results", () => chosen.group && addressOf("results", "group", "sort"), () => 4000, drawPanel),
  plan: source("plan", () => "data/plan", (answer) => (answer?.value && !answer.fault ? 5000 : 2000), drawPlan),
  past: source("past", () => addressOf("past", "period"),
    (answer) => (answer?.value?.complete && !answer.fault ? 10000 : 2000), drawPast),
  log: source("log", () => chosen.job && addressOf("log", "job"), () => 1000, drawLog),
};

function chosenNodes() {
  const nodes = answers.board.value?.nodes ?? [];
  const own = nodes.filter((node) => node.name === chosen.node);
  return own.length ? own : nodes;
}

const waitingNotice = (answer) => notice(answer?.fault ? sentence(answer.fault) : "Asking the daemon…");

function drawStatus() {
  const { value: board, user } = answers.board;
  const fault = serverFault ?? answers.board.fault;
  const at = board && near(seconds(board.at), Date.now() / 1000);
  document.body.classList.toggle("stale", Boolean(fault));
  byId("banner").hidden = !fault;
  show(byId("banner"), fault && `${sentence(fault)} ${board ? `What is below is from ${at}.` : ""} Retrying.`);
  show(byId("pulse"), h("i.dot"), [fault ? "offline" : "live", at, `as ${user}`].filter(Boolean).join(" · "));
  const risks = board?.at_risk.length ? `${count(board.at_risk.length)} at risk · ` : "";
  document.title = `${fault ? "offline · " : board ? `${risks}${count(board.jobs_running)} running · ` : ""}wattshed`;
}

function drawBoard() {
  if (answers.board.version !== VERSION) location.reload();
  drawStatus();
  const board = answers.board.value;
  if (!board) return show(byId("devices"), waitingNotice(answers.board));
  showPicker("node", `All ${count(board.nodes.length)} nodes`, board.nodes.map((node) => node.name));
  show(byId("totals"), totalsView(board));
  showAttention(board);
  show(byId("devices"), devicesView(chosenNodes(), board.jobs));
}

// A choice from an old address stays in the list, so that it can be seen and undone.
function showPicker(field, everything, names) {
  const picker = byId(field);
  const all = [...new Set([...names, chosen[field]])].filter(Boolean);
  show(picker, h("option", { value: "" }, everything), all.map((name) => h("option", { value: name }, name)));
  if (picker.value !== chosen[field]) picker.value = chosen[field];
  picker.hidden = all.length < 2 && !chosen[field];
}

function drawJobs() {
  const [found, nowS] = [answers.jobs?.value, Date.now() / 1000];
  if (!found) return show(byId("jobs"), waitingNotice(answers.jobs));
  byId("jobs").ariaBusy = String(!sources.jobs.isCurrent());
  showPicker("user", "All users", found.users);
  show(byId("kinds"), kindsView(found.kinds, chosen.kind));
  show(byId("jobs"), jobsView(found, nowS));
  byId("groups").parentElement.hidden = !found.groups.length;
  show(byId("groups"), groupsView(found, nowS));
}

function drawPlan() {
  const [plan, target] = [answers.plan?.value, byId("plan")];
  show(target, plan ? planView(plan, chosenNodes(), answers.board.value?.reservations ?? [], chosen.horizon, target.clientWidth) : waitingNotice(answers.plan));
}

function drawPast() {
  const [past, target] = [answers.past?.value, byId("power")];
  show(target, past ? powerView(past, pointed, target.clientWidth) : waitingNotice(answers.past));
  show(byId("energy"), past ? energyView(past, chosen.period) : waitingNotice(answers.past));
}

function drawPanel() {
  const [answer, details] = [chosen.job ? answers.job : answers.results, byId("details")];
  byId("panel").hidden = !chosen.job && !chosen.group;
  byId("log-part").hidden = !chosen.job;
  if (byId("panel").hidden) return;
  const title = chosen.job ? `Job ${chosen.job} ${answer?.value?.job.name ?? ""}` : `Results of ${chosen.group}`;
  show(byId("panel-heading"), panelHeading(title));
  // The job may have been pruned while its panel was open.
  const fault = answer?.fault && h("p.warn", `${sentence(answer.fault)} This is from before.`);
  if (!answer?.value) show(details, waitingNotice(answer));
  else if (chosen.job) show(details, fault, jobPanelView(answer.value, Date.now() / 1000, details.clientWidth - 32));
  else show(details, fault, resultsView(answer.value, chosen.sort));
  drawLog();
}

function drawLog() {
  if (chosen.job) showLog(answers.log);
}

function drawAll() {
  const buttons = (field, values) => values.map((value) =>
    chooser("", field, value, { "aria-pressed": value === chosen[field] }, value));
  show(byId("horizons"), buttons("horizon", Object.keys(HORIZONS_S)));
  show(byId("periods"), buttons("period", PERIODS));
  if (byId("search").value !== chosen.search) byId("search").value = chosen.search;
  drawBoard();
  drawPlan();
  drawPast();
  drawJobs();
  drawPanel();
}

function point(event) {
  const box = event.type === "pointermove" && event.target.closest(".plot")?.getBoundingClientRect();
  pointed = box ? Math.max((event.clientX - box.left) / box.width, 0) : null;
  drawPast();
}

const askAll = () => Object.values(sources).forEach((each) => each.ask());

// Jobs are served only under a name that is new at each start. See server.py.
async function moveToName(name) {
  const address = Object.assign(new URL(location), { hostname: name });
  document.querySelector("main").hidden = true;
  try {
    await fetch(address.origin, { mode: "no-cors", signal: AbortSignal.timeout(TIMEOUT_MS) });
    location.replace(address);
  } catch {
    byId("banner").hidden = false;
    show(byId("banner"), `This browser cannot reach ${address.host}, where the page is. Safari needs macOS 26 for such a name.`,
      " Use Chrome or Firefox, or start wattshed web with --any-user, which lets in whoever has the token.");
  }
}

function start() {
  addEventListener("click", (event) => {
    const button = event.target.closest("[data-field]");
    if (button) choose(button.dataset.field, button.dataset.value);
  });
  addEventListener("keydown", (event) => event.key === "Escape" && event.target !== byId("search") && choose("panel", ""));
  addEventListener("popstate", followChoices);
  addEventListener("resize", drawAll);
  document.addEventListener("visibilitychange", () => document.hidden || askAll());
  for (const field of ["node", "user", "search"]) {
    byId(field).addEventListener("input", (event) => choose(field, event.target.value));
  }
  watchLog(drawLog);
  byId("power").addEventListener("pointermove", point);
  byId("power").addEventListener("pointerleave", point);
  drawAll();
  askAll();
}

if (answers.board.move_to) moveToName(answers.board.move_to);
else start();
