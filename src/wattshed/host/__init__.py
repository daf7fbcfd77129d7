"""What Linux offers, made safe to use.

files, log_file      durable writes and locks; reading a log that may be cut
sockets, messages    Unix sockets; whole messages over a stream
processes, programs  finding and ending processes; starting wattshed's own
commands             a command's start, and its exit status
identity             acting with a user's rights in a program that runs as root
inheritance          the restrictions that a process takes from its starter
polling, threads     waiting for what gives no sign, or may never return
systemctl            asking systemd
git                  the state of a checkout
"""
