"""moto's S3 on 127.0.0.1, with a log of requests. It prints its port."""

import logging
import sys
import threading

from moto.server import create_backend_app
from werkzeug.serving import make_server

s3, log = create_backend_app("s3"), open(sys.argv[1], "a", buffering=1)  # noqa: SIM115
# Keys under `paired` are served two at a time or not at all.
pairs = threading.Barrier(2)


def application(environment, respond):
    method, path = environment["REQUEST_METHOD"], environment["PATH_INFO"]
    log.write(f"{method} {path}\n")
    if "/paired.zarr/c/" in path:
        try:
            pairs.wait(20)
        except threading.BrokenBarrierError:
            respond("403 Forbidden", [])
            return []
    return s3(environment, respond)


logging.disable(logging.INFO)
server = make_server("127.0.0.1", 0, application, threaded=True)
print(server.port, flush=True)
server.serve_forever()
