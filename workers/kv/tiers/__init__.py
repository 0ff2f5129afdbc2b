"""KV beyond the device's pool: in host memory, on a disk, and at other workers.

tier.py, copies.py and planner.py are policy, with no tensors and no clock. The rest moves bytes.
"""
