"""Whole functions: a flat list of nodes, passes over it, and one program for all of its launches.

nodes, views, expressions, builder    the graph, and how a front end adds to it
passes/                               rewrite it
lowering, arena, constants, program   turn it into launches on one block of memory, and run them
tracing/                              the front end of `dparrays.jit`; PyTorch's is in torch/backend
"""
