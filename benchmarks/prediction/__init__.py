"""What `train_predictor.py` and `predict.py` share: the labels, the folds and the fitting.

`vision`, `language`, `kernels`, `gpumemnet` and `collected` read data sets into `labels`. Each
`fit_` module fits one model. A `_study` fits on all `folds` but one and predicts that one, which
gives the shipped ensemble, its `ranges` and its scores.
"""
