import os
import select
import termios

from tests.standin.waiting import eventually, is_alive


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([terminal], [], [], 100)[0], seen
        seen += os.read(terminal, 4096)


def test_a_shell_on_a_terminal_has_input_a_size_job_control_and_an_exit_status(nvml, queue):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (31, 97))
    modes = termios.tcgetattr(theirs)
    shell = queue.spawn(
        "shell", "--device", 1, "--", "sh", stdin=theirs, stdout=theirs, stderr=theirs
    )
    read_until(ours, b"holds gpu1")
    os.write(ours, b"echo card $CUDA_VISIBLE_DEVICES $(stty size)\n")
    read_until(ours, b"card 1 31 97")
    os.write(ours, b"sh -c 'echo $((6 * 7)); exec sleep 600'\n")
    read_until(ours, b"42")
    os.write(ours, b"\x03")
    read_until(ours, b"^C")
    os.write(ours, b"exit 5\n")
    assert shell.wait(100) == 5
    assert termios.tcgetattr(theirs) == modes
    os.close(ours), os.close(theirs)


def test_a_shell_reads_a_pipe(queue):
    assert queue.run("shell", "--", "tr", "a-z", "A-Z", input="hi\n").stdout == "HI\n"


def test_a_shell_whose_client_dies_gives_its_devices_back(queue):
    shell = queue.spawn("shell", "--", "sh", "-c", "echo $$ > pid; exec sleep 600", stdin=-1)
    pid = int(queue.read("pid"))
    shell.kill()
    assert queue.finish(1)["state"] == "cancelled"
    eventually(lambda: not is_alive(pid))
