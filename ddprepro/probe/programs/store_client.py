"""Lends torch's TCPStore to the harness, which never imports torch: one JSON request and one answer to a line.

Run with HOST, PORT and the seconds to wait for the store; `host` after them serves it too.
"""

import json
import os
import sys
from datetime import timedelta


def main() -> None:
    from torch.distributed import TCPStore

    try:
        host, port, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
        store = TCPStore(host, port, 1, sys.argv[4:] == ["host"], timedelta(seconds=seconds))
        print(json.dumps({"values": []}), flush=True)
        for line in sys.stdin:
            request = json.loads(line)
            for key, value in request["set"].items():
                store.set(key, value)
            # An empty compare-and-set reads a key without waiting for it to exist, in every torch since 1.10.
            values = [store.compare_set(key, "", "").decode() for key in request["get"]]
            print(json.dumps({"values": values}), flush=True)
    except Exception as error:
        print(json.dumps({"error": str(error)}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
