"""The table of commands. A command's module is imported only when the command runs.

Each entry names a function `(parser) -> None` that adds the command's arguments and an example,
and sets `run`, a function from the parsed arguments to the exit status.
"""

# name: ("module:function" in this package, one line of help)
COMMANDS: dict[str, tuple[str, str]] = {
    "submit": ("submit:configure_submit", "queue a command, and print its job's id"),
    "run": ("submit:configure_run", "queue a file of jobs, and show them to their end"),
    "shell": ("submit:configure_shell", "hold GPUs for a shell or a notebook"),
    "ls": ("watch:configure_ls", "list the jobs"),
    "show": ("watch:configure_show", "show all about one job"),
    "logs": ("watch:configure_logs", "print a job's output"),
    "wait": ("watch:configure_wait", "wait for jobs, and succeed only if they all did"),
    "plan": ("planning:configure_plan", "show the coming schedule as a timeline"),
    "explain": ("planning:configure_explain", "say why a job waits, or runs where it does"),
    "cancel": ("change:configure_cancel", "end jobs, with every process that they started"),
    "retry": ("change:configure_retry", "run failed, cancelled or lost jobs again"),
    "edit": ("change:configure_edit", "change the options of jobs that have not ended"),
    "hold": ("change:configure_hold", "keep queued jobs from starting"),
    "release": ("change:configure_release", "let held jobs start"),
    "devices": ("watch:configure_devices", "list the devices, and what is on them"),
    "top": ("top:configure", "a live view of devices, watts, jobs and deadlines"),
    "web": ("web:configure", "the live view in a browser, and Prometheus metrics"),
    "report": ("report:configure", "kWh, cost and CO2 by job, group, user or node, with charts"),
    "drain": ("admin:configure_drain", "start no more jobs on a node or device"),
    "resume": ("admin:configure_resume", "put a drained node or device back in service"),
    "doctor": ("admin:configure_doctor", "say what is wrong, and what to do about it"),
    "prune": ("admin:configure_prune", "delete old jobs and their logs, keeping their energy"),
    "daemon": ("daemon:configure", "start, stop or install the daemon"),
    "cluster": ("cluster:configure", "make one queue of several machines"),
    "measure": ("measure:configure", "run a command, and report its time and energy"),
    "power": ("power:configure", "allow power control, find the best setting, or restore"),
    "predict": ("predict:configure", "predict a model's time, energy and memory on any GPU"),
    "occupancy": ("occupancy:configure", "work out a kernel's occupancy, or read a profile's"),
    "load": ("load:configure", "measure an inference server's latency and energy"),
    "serve": ("serve:configure", "serve the same traffic with less energy, or serve an ONNX file"),
    "simulate": ("simulate:configure", "run a workload on a virtual cluster"),
    "completion": ("completion:configure", "print a shell's completion script"),
}
