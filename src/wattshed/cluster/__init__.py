"""Several machines. Ray finds the nodes, and carries one stream of bytes to each.

    daemon (head) -- nodes.sock -- link -- Ray -- relay -- head.sock -- daemon (member)

`wire` is what the two daemons say on that stream. Only `link` and `relay` import Ray, and each has
a process of its own, because Ray ends any process of its own that loses the head. `runner` runs Ray
itself, under `environment`, `credentials` and `confined/`, and the daemon's `programs` keeps it and
the link alive. `joining` and `leaving` change a node's `membership`. `this_node` gives
its name and settings to commands.
"""
