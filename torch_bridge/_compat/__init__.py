"""Every private name of another library's that we use, and every patch that we apply.

Each is resolved and tried out on first use, by a probe. `probes` says how to write one.
"""
