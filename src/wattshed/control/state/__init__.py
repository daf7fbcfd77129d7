"""All that the queue knows. `queue_state` holds these parts, and each keeps its own indexes.

jobs, ready_queue   the unfinished jobs, and those that could start
demands             what each is expected to need
fleet               the nodes and their devices
fair_share          how much each user has had
watts_queue         jobs that wait for room in a power budget
"""
