"""What waits for the disk, and what does not."""

import copy

import pytest

from tests.builders import Bench, node
from wattshed.control import events
from wattshed.control.instructions import Adjust, Forget, RunHook, Start, Stop
from wattshed.control.outbox import Outbox

A, B = node("V100", name="a"), node("V100", name="b")


@pytest.fixture
def bench():
    made = Bench(A)
    made.tell(events.NodeJoined(made.now_s, B))
    return made


def flush(bench, outbox, saved):
    """The kinds of instruction that reach a node."""
    for instruction in bench.instructions:
        outbox.take(instruction)
    bench.instructions.clear()
    if saved:
        outbox.note_saved()
    return [type(each) for each in outbox.release() if hasattr(each, "node")]


def test_a_start_and_the_stop_behind_it_wait_for_the_disk(bench):
    outbox = Outbox(())
    job = bench.submit()
    bench.tell(events.Cancelled(bench.now_s, (job.id,)))
    assert flush(bench, outbox, saved=False) == []
    assert flush(bench, outbox, saved=True) == [Start, Stop]


def test_a_record_is_kept_until_its_exit_status_is_on_disk(bench):
    outbox = Outbox(())
    job = bench.submit(on_end="true")
    flush(bench, outbox, saved=True)
    bench.exit(job)
    assert flush(bench, outbox, saved=False) == []
    assert flush(bench, outbox, saved=True) == [RunHook, Forget]


def test_a_job_on_a_node_that_returns_can_be_cancelled_on_a_full_disk(bench):
    job = bench.submit(node="b")
    outbox = Outbox([copy.deepcopy(job)])
    bench.instructions.clear()
    bench.tell(events.NodeLost(bench.now_s, B))
    bench.tell(events.NodeJoined(bench.now_s, B, (job.key,)))
    bench.tell(events.Cancelled(bench.now_s, (job.id,)))
    assert flush(bench, outbox, saved=False) == [Start, Adjust, Stop]


def test_an_attempt_that_is_written_off_while_its_start_waits_never_starts(bench):
    outbox = Outbox(())
    job = bench.submit(node="b", restartable=True)
    assert flush(bench, outbox, saved=False) == []
    bench.tell(events.NodeLost(bench.now_s, B))
    bench.tell(events.NodeOverdue(bench.now_s, "b"))
    bench.tell(events.NodeJoined(bench.now_s, B))
    assert len(job.attempts) == 2
    assert flush(bench, outbox, saved=True) == [Start]


def test_a_hook_that_is_dropped_while_it_waits_never_runs(bench):
    outbox = Outbox(())
    job = bench.submit(node="b", on_end="true")
    flush(bench, outbox, saved=True)
    bench.exit(job)
    bench.tell(events.NodeLeft(bench.now_s, "b"))
    assert flush(bench, outbox, saved=True) == [Forget]
