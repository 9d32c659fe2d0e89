"""Copy a file, on the server where that can be verified."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

from zlib_ng.zlib_ng import crc32

from .._util.units import MIB
from ..errors import CheckpointError
from .base import Features, Part, Store, StoredRange, Upload
from .parts import choose_part_size, count_parts
from .retry import Retry


def discard(store: Store, upload: Upload) -> bool:
    """Abort `upload`, even after a cancellation. False if the store did not answer, which leaves it to `gc`."""
    with suppress(CheckpointError):
        if upload.unfinished:
            store.with_retry(Retry(3)).abort(upload.unfinished)
        return True
    return False


def copy_file(store: Store, source: str, target: str, elsewhere: Store | None = None) -> None:
    """`elsewhere` is the store of the `source`, if that is another than the `store` of the `target`."""
    with closing((elsewhere or store).open(source)) as reader:
        if not elsewhere and store.copy_whole(reader, target):
            return
        part_size = choose_part_size(reader.size, 16 * MIB)
        count = count_parts(reader.size, part_size)
        # The parts' CRCs are unknown without reading them, so the upload must not declare any.
        upload = store.begin(target, count, Features("md5"), copying=True)
        parts = [
            Part(index + 1, index * part_size, min(part_size, reader.size - index * part_size), 0, ())
            for index in range(count)
        ]

        def copy_on_server(part: Part) -> bool:
            return upload.copy(part, StoredRange(source, reader.version or "", part.offset))

        def pass_through(part: Part) -> None:
            data = memoryview(reader.read(part.offset, part.size))
            upload.write(replace(part, crc=crc32(data), views=[data]), lambda size: None)

        try:
            with ThreadPoolExecutor(4 if upload.parallel else 1) as pool:
                is_copied = reader.version and not elsewhere and False not in list(pool.map(copy_on_server, parts))
                if not (is_copied and upload.is_copy_of(reader.version or "")):
                    list(pool.map(pass_through, parts))
            upload.commit()
        except (CheckpointError, KeyboardInterrupt):
            discard(store, upload)
            raise
