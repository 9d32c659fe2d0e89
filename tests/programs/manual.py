"""Runs the Python examples of one page of the manual, in order, each with a new model."""

from common import config

from examples.model import Model, data

if config["deepspeed"]:
    from harness import cpu_deepspeed

    cpu_deepspeed.allow()

names = {"__name__": "__main__"}
for block in config["blocks"]:
    names.update(model=Model(), loader=data())
    exec(block, names)
