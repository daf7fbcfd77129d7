"""Requests that read jobs, and the views that they answer with.

reading   list, show, find, wait and log. `listing` folds groups and searches
views     a job, from its `attempts`, `forecast`, `reasons` and `warnings`
"""
