"""Every private name of another library's that we use, and every patch that we apply.

Each is looked up on first use and tested by a probe: a small check that it still behaves as we
expect. `probes` says how to write one.
"""
