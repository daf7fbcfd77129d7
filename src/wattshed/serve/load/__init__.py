"""`wattshed load`: offer a server requests on a schedule, and measure its latency and energy."""
