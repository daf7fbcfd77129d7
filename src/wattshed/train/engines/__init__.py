"""Ways to compute every learner's gradient for one round.

`base` has the interface and the loop, which is the reference. `vectorised` (with its `kernels`) and
`graphs` are faster on some models and wrong on others, so `choice` admits one only after `matching`
has compared it with the loop. `frozen` notices a Python value that a graph would not see change.
"""
