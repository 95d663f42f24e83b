"""Private training on several processes: with replicas, or under `fully_shard` (FSDP2).

FSDP's own hooks would add up the examples' gradients before they can be clipped, and need all
ranks to run the same passes. So during `backward` we gather and reduce in their place.
"""
