"""The short way through the commonest healthy step on the host: a plain call, a loss of its one result, an update.

A step's own work leaves the processor's caches cold, so our cost goes with how much of our code runs. Each part here
either leaves things as the long way would, or declines and leaves it to that. It sends no event, since it repeats one
that was announced. It takes no shield, since the program has no mode of its own and the tensors are plain.
"""
