"""The process that runs one attempt, and outlives the daemon.

startup      the way in: the lock, the claim and the exit record
supervisor   the attempt from its start to its end, under the agent's commands
loop         its event loop
connections  the agent's and a shell's, and restarting a daemon for a job that waits to be resumed
stopping     why it is stopped, its time limits and grace, and signals
command      starting the job's command
launchers    adapting the tools that a job calls, through launcher_site/ and wrappers/
output       the job's terminal, which feeds log/ and progress/
streams      pipes in its place, for --error
leftovers    whether what the command left behind is still at work
pausing      freezing the job while its partner runs alone
memory_watch its peak memory, and its end if it passes --mem
suspension   taking it off its GPU and back; visitors tells when its user has returned
sampling/    what is measured and set each second
clock        time that cannot be set, and budgets of CPU time
"""
