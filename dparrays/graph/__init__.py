"""Whole functions: a flat list of nodes, passes over it, and one program for all of its launches.

nodes, views, symbols, builder   the graph, and how a front end adds to it
passes/                          rewrite it, once
lowering, storage, tasks         turn it into tasks on buffers, once
schedule, arena                  what the programs for all of its sizes share
program, constants               plan and bind the tasks for one set of sizes, and run them
"""
