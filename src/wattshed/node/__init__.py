"""One machine. Its two kinds of process import nothing of each other, and share the rest.

agent/       in the daemon: instructions in, events out
supervisor/  one process for each attempt, forked by the launcher
messages     what passes between the two
folder       what a supervisor leaves on disk for any later daemon
enclosure/   which processes are a job's
ending       ending an attempt, even one that was suspended or has no supervisor
containers   ending those that it started through Docker
frozen_code  the process that keeps a job's copy of its code
self_test    `doctor --gpu`, which needs neither
notifier     the program that sends a notification
"""
