"""A job's log.

log          the way in: output is drawn, gathered into batches, and read for metrics
screen       what a terminal would show of it
writer       the file, which is cut to its limit
final_error  the error that ended a job, from the log's tail
"""
