// The drawer with the end of one job's log.

function logHeadingView(id, job) {
  const facts = job ? [job.user, job.state, done(job), job.place, job.note] : [];
  return [
    h("div.line",
      h("h2.cut", `Job ${id} ${job?.name ?? ""}`),
      h("span.faint.cut.facts", facts.filter(Boolean).join(" · ")),
      chooser("close", "job", "", { title: "Close (Esc)" }, "Close")),
    job?.command && h("div.faint.cut.command", { title: job.command.join(" ") }, job.command.join(" ")),
  ];
}

// It follows the end. While the reader has scrolled back or selected text, it holds still.
function showLog(pre, answer) {
  const isAtEnd = pre.scrollHeight - pre.scrollTop - pre.clientHeight < 8;
  const selection = getSelection();
  if (answer && (!isAtEnd || (!selection.isCollapsed && pre.contains(selection.anchorNode)))) return;
  const lines = answer?.value;
  const excuse = answer?.fault ? sentence(answer.fault) : lines ? "No output." : "Reading the log…";
  show(pre, lines?.length ? lines.join("\n") : h("span.faint", excuse));
  pre.scrollTop = pre.scrollHeight;
}
