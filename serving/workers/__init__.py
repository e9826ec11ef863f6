"""HTTP in processes of their own, around the one that has the GPU.

A request takes about three times as much Python outside the engine as inside it. Under one GIL, that and not the GPU
sets the throughput on many hosts.
"""
