// The end of one job's log. It follows until the reader scrolls back or selects text, and says which.

const logBox = byId("log");
let isFollowing = true;
let scrolledTo = 0;

function isSelectingLog() {
  const selection = getSelection();
  return !selection.isCollapsed && logBox.contains(selection.anchorNode);
}

function showLog(answer) {
  isFollowing ||= !answer;
  const holdsStill = answer && (!isFollowing || isSelectingLog());
  show(byId("following"), holdsStill ? h("button.plain.warn", "Paused. Follow the end") : h("span.faint", "Following"));
  if (holdsStill) return;
  const lines = answer?.value;
  const placeholder = answer?.fault ? sentence(answer.fault) : lines ? "No output." : "Reading the log…";
  show(logBox, lines?.length ? lines.join("\n") : h("span.faint", placeholder));
  logBox.scrollTop = logBox.scrollHeight;
  scrolledTo = logBox.scrollTop;
}

// Only a move back is the reader's doing. A window that gets shorter also leaves the end out of sight.
function noteScrolling() {
  const isAtEnd = logBox.scrollHeight - logBox.scrollTop - logBox.clientHeight < 8;
  isFollowing = isAtEnd || (isFollowing && logBox.scrollTop >= scrolledTo);
  scrolledTo = logBox.scrollTop;
}

function watchLog(draw) {
  logBox.addEventListener("scroll", () => (noteScrolling(), draw()));
  new ResizeObserver(draw).observe(logBox);
  document.addEventListener("selectionchange", draw);
  byId("following").addEventListener("click", () => {
    getSelection().removeAllRanges();
    isFollowing = true;
    draw();
  });
}
