"""Ways to compute every learner's gradient for one round.

`loop` is the reference. `vectorised`, `compiled` and `graphs` are faster on some models and wrong
on others, so `choice` admits one only after `matching` has compared it with the loop.
"""
