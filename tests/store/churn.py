"""Writes, touches and deletes until it is killed: python -m tests.store.churn FOLDER WEIGHTS CAP SEED."""

import random
import sys
import time
from pathlib import Path

from tests.store.support import Place, make_record, state_of

if __name__ == "__main__":
    store, rng = Place(Path(sys.argv[1])).open(sys.argv[2], int(sys.argv[3])), random.Random(sys.argv[4])
    store.records()
    print("ready", flush=True)
    while True:
        chain = []
        for _ in range(rng.randint(1, 12)):
            tokens = [rng.randrange(30)] * rng.choice([1, 300, 1024])
            size = 20_000 * (tokens[0] % 8)
            chain.append(make_record(store, chain[-1] if chain else None, tokens, size, time.time()))
            store.write(chain[-1], state_of(chain[-1]))
        store.touch([(record.key, time.time(), 1) for record in chain])
        store.delete([record.key for record in chain[:5:-1]])
        store.flush()
