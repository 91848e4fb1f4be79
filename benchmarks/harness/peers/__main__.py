"""One step of a bare engine on one rank, in a new process. It reads a pickled config, and pays for no config file."""

import pickle
import sys

from benchmarks.harness.peers.loop import train_peer
from zerotrain.bench.measure import Effort
from zerotrain.runtime.mesh import ranks

if __name__ == "__main__":
    ranks.join(60)
    train_peer(tuned=False, effort=Effort(steps=1, warmup=0), config=pickle.load(sys.stdin.buffer))
