"""The commands on a real queue. `benchmarks/against_slurm` holds many more lines to Slurm's own."""

import sys

from tests.shared_data import shared_path
from tests.slurm.driver import Slurm
from tests.standin.waiting import eventually, is_alive

WAITS = "until [ -e gate ]; do sleep 0.05; done"


def test_an_array_runs_each_task_on_the_gpus_that_it_asked_for(nvml, queue, tmp_path, monkeypatch):
    slurm = Slurm(queue, tmp_path, monkeypatch)
    script = shared_path("cases", "files", "array.sbatch")
    assert slurm.run("sbatch", "--wait", script).stdout == "Submitted batch job 1\n"
    assert (queue.work / "slurm-1_3.out").read_text() in (
        "cards=0,1 task=3\n",
        "cards=1,0 task=3\n",
    )
    assert slurm.lines("sacct", "-nPj1", "-o", "JobID,State,Timelimit") == [
        f"1_{index}|COMPLETED|01:30:00" for index in (1, 2, 3)
    ]


def test_steps_side_by_side_get_gpus_of_their_own(nvml, queue, tmp_path, monkeypatch):
    slurm = Slurm(queue, tmp_path, monkeypatch)
    step = f"srun -n1 --gres=gpu:1 sh -c 'echo > card$CUDA_VISIBLE_DEVICES; {WAITS}' &"
    job = slurm.batch("#SBATCH -G2", step, step, "wait")
    queue.read("card0"), queue.read("card1")
    queue.open()
    assert slurm.output(job) == ""
    assert slurm.output(slurm.batch('echo "[$CUDA_VISIBLE_DEVICES]"')) == "[]\n"


def test_a_step_never_gets_a_card_that_it_did_not_ask_for(nvml, queue, tmp_path, monkeypatch):
    slurm = Slurm(queue, tmp_path, monkeypatch)
    lines = "srun printenv CUDA_VISIBLE_DEVICES | sort", "srun -n1 --gres=gpu:v100:1 echo ran"
    job = slurm.batch("#SBATCH -G2 --ntasks-per-gpu=1", *lines)
    first, second, refusal = slurm.output(job).splitlines()
    assert (first, second) == ("0", "1") and 'choice of "v100"' in refusal


def test_what_only_looks_like_a_pattern_stays_text_in_a_path(slurm, queue):
    (folder := queue.work / "5%j{id}").mkdir()
    slurm.run("sbatch", "-W", "-D", folder, "-Ja%jb", "-o", "%x_%%j_{id}_{%}_%j", "--wrap=true")
    queue.run("submit", "--wait", "--chdir", folder, "--name={id}", "--output=%x_{id}", "true")
    assert sorted(path.name for path in folder.iterdir()) == ["a%jb_%j_{id}_{%}_1", "{id}_2"]


def test_steps_divide_their_jobs_memory_and_have_names(slurm):
    step = "srun -n1 --mem=600 sh -c 'echo in; sleep 0.3; echo out' &"
    named = "srun -Jmine --begin=now+1hour printenv SLURM_JOB_NAME"
    job = slurm.batch("#SBATCH --mem=1G", step, step, "wait", named, "srun --mem=2G true")
    *turns, remark, name, refusal = slurm.output(job).splitlines()
    assert turns == ["in", "out", "in", "out"] and name == "mine"
    assert "--begin is for a job" in remark and "needs 2G of memory" in refusal


def test_waiting_jobs_are_changed_and_selected_as_in_slurm(slurm):
    slurm.batch("#SBATCH -H -t30 -c2 --mem-per-cpu=20 -p gpu -J kept", WAITS)
    slurm.run("sbatch", "-H", "--wrap=true")
    slurm.run("scontrol", "update", "job", 1, "TimeLimit=+15")
    slurm.run("scontrol", "hold", "name=kept")
    assert "no time" in slurm.run("scontrol", "update", "job=1", "TimeLimit=-45", status=1).stderr
    slurm.run("scancel", "-p", "main")
    slurm.run("scancel", "--account", "")  # As from a variable that is not set.
    assert slurm.lines("squeue", "-h", "--states=PD", "--job", 1, "-o%j") == ["kept"]
    assert slurm.lines("squeue", "-ho", "%i %l %m") == ["1 45:00 20M"]
    assert slurm.lines("sacct", "-Po", "ALL")[0].startswith("JobID|JobIDRaw|JobName|")


def test_an_array_is_listed_capped_and_cancelled_by_slurms_ids(slurm, queue):
    slurm.batch("#SBATCH -a 0-6:2%1 -J 'a\x1b[2J' -p gpu", WAITS)
    queue.until(1, "running")
    assert slurm.lines("squeue", "-h", "-o", "%i %t %r %P %j") == [
        r"1_[2,4,6%1] PD JobArrayTaskLimit gpu a\x1b[2J",
        r"1_0 R None gpu a\x1b[2J",
    ]
    slurm.run("scancel", "1_4")
    assert slurm.lines("sacct", "-nP", "-o", "JobID,State", "-j", "1_4") == ["1_4|CANCELLED"]
    slurm.run("scancel", 1)
    eventually(lambda: slurm.lines("squeue", "-h") == [])


def test_progress_is_read_from_the_files_that_srun_writes(slurm, queue):
    job = slurm.batch("srun -o task-%j.%t echo ' 50%|#| 5/10 [00:01<00:01, 5it/s]'", WAITS)
    eventually(lambda: queue.show(job)["progress"] == 0.5)
    queue.open()
    assert slurm.output(job) == "" and "5/10" in queue.read(f"task-{job}.0")


def test_only_jobs_that_came_this_way_see_slurms_variables(slurm, queue):
    inner = (
        f"{sys.executable} -m wattshed submit --wait -- sh -c 'env | grep -c SLURM' 2> /dev/null"
    )
    job = slurm.batch("#SBATCH -J outer", "echo $SLURM_JOB_NAME $MASTER_PORT", f"srun {inner}")
    assert slurm.output(job).startswith("outer\n0\n")


def test_a_failed_task_ends_the_others_only_if_asked(slurm, queue):
    (queue.work / "in3").write_text("data\n")
    task = "sh -c '[ $SLURM_PROCID = 0 ] && exit 5; sleep $0; echo lived' "
    lines = (f"srun {option} {task} {s} 2>&-" for option, s in [("", 0), ("-K", 900), ("-W1", 900)])
    slurm.batch("#SBATCH -n2 -a3 -i in%a -o out", "cat", *lines)
    assert queue.finish(1)["exit_code"] == 137
    assert queue.read("out") == "data\nlived"


def test_a_task_that_is_killed_takes_its_children_with_it(slurm, queue):
    first = "until [ -s child ]; do sleep 0.05; done; exit 5"
    task = f"if [ $SLURM_PROCID = 0 ]; then {first}; fi; sleep 900 & echo $! > child; wait"
    slurm.batch("#SBATCH -n2", f"srun -K sh -c '{task}'", WAITS)
    child = int(queue.read("child"))
    eventually(lambda: not is_alive(child))
    assert queue.show(1)["state"] == "running"


def test_a_script_finds_its_code_as_it_was_by_any_path(slurm, queue):
    (helper := queue.work / "helper.sh").write_text("echo old")
    lines = "sh helper.sh", f"srun sh {helper}", "cd /; sh $SLURM_SUBMIT_DIR/helper.sh"
    job = slurm.batch(*lines, options=["--hold"])
    helper.write_text("echo edited")
    slurm.run("scontrol", "release", job)
    assert slurm.output(job) == "old\n" * 3


def test_hold_leaves_a_running_job_alone_and_suspend_does_not(slurm, queue):
    queue.until(job := slurm.batch("echo > up", WAITS), "running")
    queue.read("up")
    slurm.run("scontrol", "hold", job)
    assert queue.show(job)["state"] == "running"
    slurm.run("scontrol", "suspend", job)
    queue.until(job, "suspended")
    assert slurm.lines("sacct", "-nP", "-o", "State") == ["RUNNING"]
    slurm.run("scontrol", "resume", job)
    queue.open()
    assert queue.finish(job)["state"] == "done"


def test_sbatch_waits_for_a_status_and_gives_1_for_a_signal(slurm):
    assert slurm.run("sbatch", "-W", "--wrap=exit 143", status=None).returncode == 143
    assert slurm.run("sbatch", "-W", "--wrap=kill $$", status=None).returncode == 1


def test_srun_outside_a_job_queues_and_attaches(slurm):
    result = slurm.run("srun", "-n2", "-l", "sh", "-c", "cat; exit 3", input="in\n", status=3)
    assert sorted(result.stdout.splitlines()) == ["0: in", "1: in"]
    assert slurm.lines("salloc", "-n2", "srun", "echo", "task") == ["task", "task"]


def test_bad_input_has_slurms_status_and_nothing_on_standard_output(slurm):
    for words, status, message in [
        (["sbatch", "--time=soon", "--wrap=true"], 255, '--time: "soon" is not a time'),
        (["sbatch", "--gres=gpu", "--wrap=true"], 1, "there is no GPU here"),
        (["sbatch", "missing.sh"], 1, "missing.sh: No such file"),
        (["squeue", "-j", "9"], 1, "there is no job 9"),
    ]:
        result = slurm.run(*words, status=status)
        assert message in result.stderr and result.stdout == ""
