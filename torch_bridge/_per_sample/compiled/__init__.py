"""The compiled route: traces the vectorised route once, and replays it while nothing has changed.

`operators/` records the operators that ran below vmap and autograd, and turns them into a program.
`python/` records the Python state that the loss read, and turns it into a guard, as in
torch.compile. `route` replays a program whose guard passes.
"""
