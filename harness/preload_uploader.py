"""What an uploader imports and parses before its first request, done once by the process that `warm` copies."""

import lightning_async_ckpt.storage.s3.store
import lightning_async_ckpt.uploader.service  # noqa: F401
from lightning_async_ckpt.storage.s3.client import Client
from lightning_async_ckpt.storage.s3.options import S3Options

Client(S3Options({"endpoint_url": "http://127.0.0.1:1"}, anonymous=True)).connect()  # which sends nothing
