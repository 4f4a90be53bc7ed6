"""moto's S3 on 127.0.0.1, with a log of requests and with faults on demand. It prints its port.

A bucket's faults are in a JSON file of its name beside the log: by method and key, the status and body to
answer with, and perhaps how many times.
"""

import json
import logging
import sys
import threading
from collections import Counter
from pathlib import Path

from moto.server import create_backend_app
from werkzeug.serving import make_server

s3, log = create_backend_app("s3"), open(sys.argv[1], "a", buffering=1)  # noqa: SIM115
# Keys under `paired` are served two at a time or not at all.
pairs = threading.Barrier(2)
failed, one_at_a_time = Counter(), threading.Lock()


def application(environment, respond):
    method, path = environment["REQUEST_METHOD"], environment["PATH_INFO"]
    log.write(f"{method} {path}\n")
    bucket, _, key = path[1:].partition("/")
    faults = Path(log.name).with_name(f"{bucket}.json")
    fault = faults.exists() and json.loads(faults.read_text()).get(f"{method} {key}")
    if fault and fault[2:] != [failed[method, path]]:
        failed[method, path] += 1
        environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
        respond(f"{fault[0]} Fault", [("Content-Type", "application/xml")])
        return [fault[1].encode()]
    if "/paired.zarr/c/" in path:
        try:
            pairs.wait(20)
        except threading.BrokenBarrierError:
            respond("403 Forbidden", [])
            return []
    # moto tests a write's condition and then writes, in two steps. S3 does both in one.
    with one_at_a_time:
        return s3(environment, respond)


logging.disable(logging.INFO)
server = make_server("127.0.0.1", 0, application, threaded=True)
print(server.port, flush=True)
server.serve_forever()
