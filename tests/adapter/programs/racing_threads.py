"""Two threads make a large value at the same moment, round after round."""

import sys
import threading

import torch

barrier = threading.Barrier(2)


def race(lane):
    for lap in range(int(sys.argv[1])):
        barrier.wait()
        torch.full((4,), float(lap)).add(1e6 * lane)  # @large


threads = [threading.Thread(target=race, args=(lane,)) for lane in (1, 2)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
