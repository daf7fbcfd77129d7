"""Every tuned number of the planner, with what earns it.

A figure is the change that `benchmarks/ablation.py` simulates with the rule switched off, on the
workloads named. On "busy", another seed moves energy by 0.4%, turnaround by 2%, misses by 3% and
lateness by 25%. On "plain", chance alone moves energy by 1%, turnaround by 3% and misses by 15%.
A number with no figure is a choice of policy or a bound on cost.
"""

from wattshed.model.jobs.spec import Goal

# ---- The objective, in seconds of one job's turnaround

# Policy: the joules that a second of turnaround is worth.
WATTS_OF_TIME: dict[Goal, float] = {"time": 1e6, "balanced": 30.0, "energy": 5.0}
# Policy: deadlines come first. A second of lateness; and a miss, in typical runs of lateness.
LATENESS, MISS = 1000.0, 1.0
# An end is spread in a triangle of this many standard deviations each way.
# Off, on Hydra's cases with noise: misses +405%, lateness +148%.
SPREAD = 2.8
# Policy: each step down in priority, for so many steps.
PRIORITY_DISCOUNT, PRIORITY_STEPS = 0.01, 3
# Policy: a job that newer ones have overtaken for this many typical runs goes before them.
STARVED_AFTER_RUNS = 100.0

# ---- Order and waiting

# Policy: how long a job with no deadline yields to those with one, where no search places it.
YIELDS_FOR_S = 86400.0
# Policy: jobs that history expects to be shorter keep the order in which they came.
BRIEF_S = 60.0
# Policy: a running job has at least this share of its time overdue left. Otherwise one with an
# exact profile would always be about to end, and those behind it would be told so for ever.
OVERDUE_LEFT = 0.3
# Policy: a service, or a job that hangs, is taken to hold its devices for this long yet.
ENDLESS_S = 365 * 86400.0
# A guess waits for a better device only if it has so many GPUs. Off, on plain with sparser
# samples: misses +39%, lateness +49%, turnaround +2%. With none waiting: energy +3%.
GPUS_WORTH_A_WAIT = 2
# A guess is planned as this many times its median, since its long runs are most of the cost.
# At 2.2, on plain with sparser samples: energy +1.9%, misses +47%, turnaround +2%.
GUESS_SKEW = 3.2
# Policy: a job that shows no end is slowed only while it has this chance of its deadline.
SAFE_CHANCE = 0.5

# ---- The search

# Moves: for the square of the number of new jobs, at most, and the running jobs that halve that.
# With none, on Hydra's cases: misses +144%, lateness +35%. Never halved, on campus: CPU +53%.
MOVES_FOR_NEW, MOST_MOVES, RUNNING_TO_HALVE_MOVES = 2000, 800_000, 4
# And for each job that the last search placed, up to so many. Off, on busy: lateness +52%.
MOVES_FOR_PLACED, MOST_PLACED = 100, 50
# With fewer moves than this for each job, cooling starts part of the way down.
# Off, on busy: misses +8%.
MOVES_TO_COOL = 500
# The first and the last temperature, in typical runs. Always cold, on Hydra's cases: lateness +11%.
HOT, COLD = 3.0, 1e-3
# The price of lateness while the search is hot. Off, on Hydra's cases: lateness +14%.
FIRST_LATENESS = 10.0
# The settings that the kernel's arrays hold, for one job on one kind of device.
MOST_MODES = 8
# So many jobs are not searched again while all goes as planned. Off, on Hydra's cases: CPU +163%.
LONG_QUEUE = 30
# With so many jobs running, plans are a share of the median run apart, up to so many seconds.
# Off, on campus: CPU +191%.
LARGE_CLUSTER, GATHERED_SHARE, MOST_GATHERED_S = 100, 0.03, 120.0

# ---- Running jobs' settings

# How many a plan reviews, which bounds its cost.
REVIEWED = 32
# Slowdown that a job has saved up is spread over its rest, plus this many of its doubts.
# Off, on quiet with noise: 4 jobs are too slow, where none was.
SAVED_TIME_SIGMAS = 2.0

# ---- Devices kept free for urgent jobs

# The arrivals that it goes by: how recent, how many at most, and how few.
ARRIVALS_MEMORY_S, RESERVE_SAMPLE, FEWEST_ARRIVALS = 3 * 86400.0, 60, 5
# Policy: what one user submits within this long counts once towards those few.
BURST_S = 300.0
# The most, as a share of the GPUs. Off, on busy: misses +50%, lateness +200%, energy +3.2%.
RESERVE_MOST = 0.25
# Room beyond the mean of the arrivals. Off, on busy: misses +22%, lateness +109%, turnaround -8%.
RESERVE_SIGMAS = 2.5
# A job that would waste this share of its energy leaves this many times the room.
# Off, on busy: misses +15%, turnaround -3%.
WASTEFUL, WASTE_FACTOR = 0.15, 1.75
# A job is kept back for at most this many of its runs. Off, on busy: turnaround +27%, misses -29%.
MOST_DELAY_RUNS = 2.0
# It is usually kept back for about this share of that, on busy.
USUAL_HOLD = 0.7
# And only while its deadline is this many of its runs away. Off, on busy: misses +83%.
SPARE_RUNS = 3.0

# ---- The range of a waiting job's end

# At a full load, for a job with a deadline, one that is kept back, and any other: the share by
# which it may move up to the front, the waits that later jobs may add, and the share of a slower
# type's extra time. Fitted on busy, where the ranges then hold 89 ends in 100.
BY_ARRIVALS = {"due": (0.85, 1.0, 1.3), "held": (2.5, 2.0, 1.0), "other": (0.0, 1.6, 0.5)}
# Policy: no range is a single instant.
LEAST_DOUBT = 0.01
# Policy: the load is taken over at least this long, so that one burst is not taken for a stream.
SHORTEST_LOAD_S = 6 * 3600.0

# ---- Pairing

# The least gain over taking turns. Off, on sharing: turnaround +0.8%.
LEAST_PAIR_GAIN = 0.03
# A job that pairs well with most is kept for a host that few suit. Off, on sharing: makespan +1.8%.
SCARCITY = 0.5
# Long jobs are paired first. Off, on sharing: makespan +1.0%, turnaround -11%.
LENGTH = 0.2
# How many waiting jobs are compared for one host.
MOST_COMPARED = 100

# ---- Preemption

# Policy: a job is rescued while it has its run left, and this share and so many doubts more.
RESCUE_MARGIN, RESCUE_SIGMAS = 0.1, 2.0

# Policy: a job that has been stopped so often is stopped again only for a service.
MOST_PREEMPTIONS = 5

# ---- Suspension
# Figures are on "suspend". Its eight draws cannot tell the smaller rules from chance, so those also
# have one from a simplified simulation of this rule alone, on 32 to 61 draws.

# Policy: a second of a job's turnaround counts double once it has been here so long.
DOUBLES_AFTER_S = 4 * 86400.0
# Policy: a job that is back stays for this many times its moves, for each time that it has left.
LEAST_STAY = 5.0
# Policy: the doubt in a wait, as a share of it. With true profiles it changes nothing.
WAIT_SIGMA = 0.1
# A miss costs as much as being this late, whatever the job's length. Off: misses +95%.
TURN_MISS_S = 5e5
# Of `LATENESS`: a job that is late anyway should not take the best card at any cost.
# Off: energy +1.3%, turnaround +3.3%.
TURN_LATENESS_SHARE = 0.003
# The delay to the jobs that are passed counts this many times, so that a small gain moves nobody.
# Off: no change beyond chance. Simplified: suspensions +33%.
PASSING_COST = 1.5
# A second on a busy cluster's GPU, for each unit of speed that it has over the slowest.
# Off: no change beyond chance. Simplified: misses +34%, turnaround +5%.
FAST_CARD_RENT = 1.5
# And for jobs that cannot be suspended holding all such speed, this far into the newcomer's run.
# Off: lateness +27%, turnaround +2.8%. Simplified: misses +42%.
HELD_FAST_RENT, HELD_AT = 15.0, 0.3
# A job of several GPUs passes up free ones for at most this many of its runs.
# Off: misses +20%, energy +1.4%.
WIDE_DELAY_RUNS = 3.0
# A plan weighs suspension for the first jobs only, up to this many of their sites in all.
MOST_SITES_TRIED = 200

# ---- Bounds on what a plan costs the daemon

# The jobs that a plan sees of one line and of all lines, and that a forecast places.
DEPTH, MOST_WAITING, FORECAST_JOBS = 400, 800, 500
# The time for one search, and the shortest run that is worth one.
SEARCH_S, WORTH_A_SEARCH_S = 0.25, 5.0
# A plan waits for the search's process to start for this share of the longest run, up to so long.
START_WAIT_SHARE, MOST_START_WAIT_S = 0.002, 3.0
