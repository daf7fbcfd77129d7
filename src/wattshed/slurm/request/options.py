"""The options of `sbatch`, `srun` and `salloc`: those that are built, accepted and refused."""

import re

from wattshed.model.text import quoted
from wattshed.slurm.getopt import Given, Options, UsageError, not_built

_BUILT = """
    J,job-name= D,chdir= t,time= b,begin= deadline= d,dependency= H,hold signal= nice=? N,nodes=
    n,ntasks= ntasks-per-node|tasks-per-node= ntasks-per-gpu= c,cpus-per-task= cpus-per-gpu=
    mincpus= mem= mem-per-cpu= mem-per-gpu= gres= G,gpus= gpus-per-node= gpus-per-task=
    C,constraint= w,nodelist= x,exclude= O,overcommit exclusive=? Q,quiet mail-type= mail-user=
"""
# These are kept with the job, for `squeue` and `sacct` to show and select by.
LABELS = ("partition", "account", "qos", "comment", "wckey", "reservation")
# These steer a site's accounting, or only tune a placement. A job does the same without them.
_ACCEPTED = """
    p,partition= A,account= q,qos= comment= wckey= reservation= M,clusters= cluster= prefer=
    hint= threads-per-core= ntasks-per-core= ntasks-per-socket= sockets-per-node= cores-per-socket=
    B,extra-node-info= mem-bind= gres-flags= switches= network= contiguous spread-job use-min-nodes
    s,oversubscribe profile= acctg-freq= mcs-label= time-min= wait-all-nodes= tmp= v,verbose
    m,distribution= gpu-bind=
"""
_REFUSED = """
    L,licenses= F,nodefile= bb= bbf= container= cpu-freq= gpu-freq= gpus-per-socket= S,core-spec=
    thread-spec= k,no-kill=? priority= reboot uid= gid= power= delay-boot= cluster-constraint=
    get-user-env=? tres-per-task= propagate=?
"""
_STREAMS = "o,output= e,error= i,input= open-mode= export="

SBATCH = Options(
    f"""{_BUILT} {_ACCEPTED} {_STREAMS} a,array= wrap= parsable W,wait test-only requeue no-requeue
    kill-on-invalid-dep= ignore-pbs""",
    f"{_REFUSED} export-file= batch=",
    lists=("mail-type",),
)
SRUN = Options(
    f"""{_BUILT} {_ACCEPTED} {_STREAMS} pty l,label u,unbuffered K,kill-on-bad-exit=? W,wait= exact
    overlap whole jobid= mpi= cpu-bind= cpu_bind= accel-bind= E,preserve-env X,disable-status
    quit-on-interrupt""",
    f"""{_REFUSED} I,immediate=? multi-prog bcast=? prolog= epilog= task-prolog= task-epilog= x11=?
    r,relative= het-group= test-only""",
)
SALLOC = Options(
    f"{_BUILT} {_ACCEPTED} bell no-bell",
    f"{_REFUSED} I,immediate=? no-shell K,kill-command=? x11=?",
)

# `SBATCH_PARTITION` and the like stand between the directives and the command line.
_FROM_VARIABLES = """
    account partition qos reservation wckey constraint error exclusive export gpus gres input output
    signal wait job-name open-mode mem-per-cpu mem-per-gpu cpus-per-gpu gpus-per-node gpus-per-task
    requeue no-requeue
"""
SBATCH_VARIABLES = {
    **{name.upper().replace("-", "_"): name for name in _FROM_VARIABLES.split()},
    "ARRAY_INX": "array",
    "MEM_PER_NODE": "mem",
    "TIMELIMIT": "time",
}


def check_values(given: Given) -> None:
    """These are accepted only with the values that mean what wattshed does anyway."""
    if not re.fullmatch("append|truncate", given.get("open-mode", "append")):
        raise UsageError("--open-mode is append or truncate.")
    for name, fitting in [
        ("distribution", r"(block|\*)([:,].*)?"),
        ("gpu-bind", r"(verbose,)?(none|closest)"),
        ("mpi", "none"),
        ("kill-on-invalid-dep", "yes"),
    ]:
        if name in given and not re.fullmatch(fitting, given[name]):
            raise not_built(f"--{name} {quoted(given[name])}")
