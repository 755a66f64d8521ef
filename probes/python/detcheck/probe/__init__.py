"""Runs a PyTorch model for the `torch:` target, and records every module's rows.

It gathers evidence and decides nothing: the program compares the recordings and classes what it
finds. It needs only torch, and transformers for a model of theirs.
"""
