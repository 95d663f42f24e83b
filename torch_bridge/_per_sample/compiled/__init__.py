"""The compiled route: traces the vectorised route once, and replays it while nothing has changed.

`operators/` records what ran below vmap and autograd, and turns that into a program. `python/`
records what the Python code read meanwhile, and turns that into a guard. `route` joins the two.
"""
