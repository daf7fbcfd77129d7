"""A name means today's jobs, and a job never runs on the strength of one that did not succeed."""

from tests.standin.waiting import eventually


def ids(queue, *words):
    return [job["id"] for job in queue.json("ls", *words)]


def test_a_group_whose_jobs_had_all_ended_starts_afresh_and_keeps_its_older_jobs(queue):
    old = queue.finish(queue.sh("exit 1", group="sweep"))["id"]
    assert "sweep~1" in queue.run("submit", "--group", "sweep", "true").stderr
    plot = queue.sh("true", after="sweep")
    queue.run("wait", "sweep")
    assert queue.finish(plot)["state"] == "done"
    assert "nothing to retry" in queue.refused("retry", "sweep")
    assert (ids(queue, "sweep"), ids(queue, "sweep~1")) == ([2], [old])
    assert "has been used 2 times" in queue.refused("ls", "sweep~2")
    queue.kill_daemon()
    assert ids(queue, "sweep") == [2]


def test_a_group_goes_on_while_one_of_its_jobs_is_unfinished(queue):
    queue.gated(group="sweep")
    queue.finish(queue.sh("exit 1", group="sweep"))
    queue.sh("true", group="sweep")
    queue.open()
    assert ids(queue, "sweep") == [1, 2, 3]
    queue.run("wait", "sweep", status=1)


def test_a_job_moved_into_a_group_is_among_its_latest(queue):
    queue.run("drain")
    moved = queue.sh("true")
    queue.sh("true", group="sweep")
    queue.run("edit", moved, "--group", "sweep")
    assert ids(queue, "sweep") == [1, 2]


def test_a_job_retried_into_a_group_hides_none_of_its_jobs(queue):
    queue.gated(group="sweep")
    failed = queue.finish(queue.sh("exit 1", group="other"))["id"]
    queue.client.retry(failed, group="sweep")
    assert ids(queue, "sweep") == [1, 2]


def test_a_bare_wait_is_not_failed_by_old_jobs_or_blocked_by_a_service(queue):
    queue.until(queue.sh("sleep 600", service=True), "running")
    failed = queue.finish(queue.sh("test -e fixed"))["id"]
    queue.run("wait", status=1)
    new = queue.sh("true")
    assert [job["id"] for job in queue.json("wait")] == [new]
    queue.run("wait", "--mine", "--timeout", "0s", status=1)
    queue.client.retry(failed)
    assert [(job["id"], job["state"]) for job in queue.client.wait()] == [(failed, "failed")]


def test_a_retry_brings_back_the_jobs_that_were_cancelled_for_its_sake(queue):
    first, other = queue.gated(then="test -e fixed"), queue.sh("sleep 600")
    second = queue.sh("echo 2 >> order", after=first)
    third = queue.sh("echo 3 >> order", after=second)
    unwanted, doomed = queue.sh("true", after=first), queue.sh("true", after=[first, other])
    queue.client.cancel(unwanted)
    queue.open()
    queue.until(doomed, "cancelled")
    queue.finish(queue.client.cancel(other)[0]["id"])
    queue.open("fixed")
    assert [job["id"] for job in queue.json("retry", first)] == [first, second, third]
    queue.run("wait")
    assert queue.read("order").split() == ["2", "3"]


def test_a_dependent_waits_again_while_its_parent_is_retried(queue):
    parent = queue.sh("test -e fixed && until [ -e again ]; do sleep 0.05; done")
    queue.finish(parent)
    other = queue.gated()
    dependent = queue.sh("true", after_any=[parent, other])
    queue.open("fixed")
    queue.client.retry(parent)
    queue.open()
    queue.finish(other)
    assert queue.show(dependent)["reason"] == f"waiting for job {parent}"
    queue.open("again")
    assert queue.finish(dependent)["state"] == "done"


def test_a_job_that_is_done_runs_again_only_when_that_is_asked_for(queue):
    job = queue.finish(queue.sh("echo ran >> runs", group="one"))["id"]
    for name in (job, "one", "@", "--mine"):
        assert "add --include-done" in queue.refused("retry", name)
    queue.run("retry", job, "--include-done")
    assert queue.finish(job)["attempt"] == 2
    assert queue.read("runs").split() == ["ran", "ran"]


def test_a_failed_on_end_shows_in_ls_and_show(queue):
    job = queue.finish(queue.sh("true", on_end="exit 3"))["id"]
    eventually(lambda: queue.show(job)["warnings"])
    expected = {"kind": "hook_failed", "text": "--on-end failed: exit code 3"}
    assert (queue.show(job)["state"], queue.show(job)["warnings"]) == ("done", [expected])
    assert all(expected["text"] in queue.run(command).stdout for command in ("ls", "show"))


def test_a_restartable_job_that_signals_its_supervisor_is_given_up_in_the_end(queue):
    job = queue.finish(queue.sh("kill -TERM $PPID; sleep 600", restartable=True))
    assert (job["state"], job["attempt"]) == ("lost", 6)


def test_a_pruned_job_counts_as_it_ended(queue):
    running = queue.gated(group="sweep")
    failed = queue.finish(queue.sh("exit 1", group="sweep"))["id"]
    unstarted = queue.client.cancel(queue.sh("true", after=running))[0]["id"]
    waiting = queue.sh("true", after_any=running)
    assert queue.json("prune", "--older-than", "0s") == {"pruned": 2}
    for awaited in ("sweep", f"{running}-{failed}", unstarted):
        assert "is cancelled" in queue.run("submit", "--after", awaited, "true").stderr
    queue.open()
    for awaited in ("sweep", f"{running}-{waiting}", failed):
        assert f"job {failed} failed" in queue.run("wait", awaited, status=1).stderr


def test_run_fails_for_a_job_that_was_pruned_while_it_watched(queue):
    gated = "['sh', '-c', 'until [ -e gate ]; do sleep 0.05; done']"
    (queue.work / "jobs.toml").write_text(f"[[job]]\ncommand = 'false'\n[[job]]\ncommand = {gated}")
    run = queue.spawn("run", "jobs.toml")
    eventually(lambda: queue.json("prune", "--older-than", "0s")["pruned"])
    queue.open()
    assert "1 failed" in run.communicate()[0]
    assert run.returncode == 1
