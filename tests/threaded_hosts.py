"""Several hosts that load their data together, as threads of one process."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

from tapetrain.base.channels import Channels, as_channel
from tapetrain.data.prepared import open_data
from tapetrain.model_sources import model_source
from tapetrain.settings import parse_settings


class Host:
    def __init__(self, index, barrier, board):
        self.index, self.count, self.barrier, self.board = index, barrier.parties, barrier, board

    def _exchanged(self, value):
        self.board[self.index] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def gather(self, value):
        return [json.loads(text) for text in self._exchanged(json.dumps(value))]

    def gather_arrays(self, arrays):
        return {name: array for theirs in self._exchanged(deepcopy(arrays)) for name, array in theirs.items()}


def on_hosts(paths, validation=None, then=lambda data, host: data, **given):
    barrier, board = threading.Barrier(len(paths), timeout=20), [None] * len(paths)
    settings = parse_settings({"model": "mlp", **given})

    def load(index):
        host, channels = Host(index, barrier, board), Channels(as_channel(paths[index]), validation)
        try:
            return then(open_data(channels, settings, model_source(settings).needs, host).load(), host)
        except threading.BrokenBarrierError:
            return None
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(paths)) as pool:
        return list(pool.map(load, range(len(paths))))
