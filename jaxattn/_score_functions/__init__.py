"""Score and mask functions, in a form that depends on no framework and on no back end.

A front end traces a user's function into a `graph`. `hoisting` splits that into terms, which the
framework computes, and a short elementwise `program`, which the kernels run on each score.
"""
