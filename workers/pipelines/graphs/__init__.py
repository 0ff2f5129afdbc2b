"""The tensor functions that programs call. Settings come first, and tensors by keyword.

A run packs R requests, with T tokens and P prompts among them. A request's list of numbers is a
row of a float64 [R, bound] tensor, with NaN after its end. No function reads a value on the host.
"""
