"""Runs the program that its arguments name, and prints how many operations were written by the express way."""

import runpy
import sys

from torch_dap.trace.recording.express import Express

answers = []
take = Express.take


def counting(*arguments):
    answers.append(take(*arguments))
    return answers[-1]


Express.take = counting
del sys.argv[0]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    print(sum(answers))
