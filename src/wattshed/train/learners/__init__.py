"""One device's copies of the model, and what is done to them in a round.

`layout` packs the parameters into flat buffers, of which the `copies` are views. `loss` gives their
gradients, `optimizers` steps them, and `rules` keeps them together. `central` is the user's module,
and `attribute_sync` passes changes to its numbers on to the copies.
"""
