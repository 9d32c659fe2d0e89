"""The least that any upload costs: bytes written to sockets at idle priority, with no checksum and no S3 client."""

import http.client
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from harness import ROOT

PART, _CONNECTIONS = 16 << 20, 32


def signed_urls(server, url, size):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    sign = server.client.generate_presigned_url
    return [sign("put_object", {"Bucket": bucket, "Key": f"{key}/{part}"}) for part in range(-(-size // PART))]


def send(urls, part):
    """`part` gives the bytes for a number."""

    def put_some(first):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        scheme, host, *_ = urlsplit(urls[0])
        connection = (http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection)(host)
        for number in range(first, len(urls), _CONNECTIONS):
            connection.request("PUT", urls[number].removeprefix(f"{scheme}://{host}"), part(number))
            reply = connection.getresponse()
            assert (reply.read(), reply.status) == (b"", 200)

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        list(pool.map(put_some, range(min(_CONNECTIONS, len(urls)))))


def start(urls):
    """In a process of its own, as the uploader is."""
    process = subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, stdin=subprocess.PIPE, text=True)
    with process.stdin:
        process.stdin.write("\n".join(urls))
    return process


if __name__ == "__main__":
    noise = os.urandom(PART)
    send(sys.stdin.read().split(), lambda number: noise)
