"""`power sweep`: run the same work at each power setting, and say which is best.

`design` checks a request against the hardware and makes a `Sweep`. `runner` makes its runs, of a
`command` or of the `kernels`, into a `journal`. `analysis` and `advice` turn runs into results, and
`outputs` writes them.
"""
