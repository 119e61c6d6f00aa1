"""Gives ddprepro, which never imports torch, access to a `torch.distributed.TCPStore`.

Usage: store_client HOST PORT TIMEOUT_SECONDS [host]. With `host`, this process also runs the store's server.
Each line of stdin is a JSON request, `{"set": {key: value}, "get": [key]}`. Each gets one line of JSON on stdout.
"""

import json
import os
import sys
from datetime import timedelta


def main() -> None:
    from torch.distributed import TCPStore

    try:
        host, port, timeout_seconds, *role = sys.argv[1:]
        store = TCPStore(host, int(port), 1, role == ["host"], timedelta(seconds=float(timeout_seconds)))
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
