"""`wattshed web`: a read-only server of the live page and of Prometheus metrics.

It knows the queue only through the daemon's socket, so it shows no more than its user may see.
`page/` holds what runs in the browser.
"""
