"""Copy a file inside one store, on the server where it can."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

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


def copy_file(store: Store, source: str, target: str) -> None:
    with closing(store.open(source)) as reader:
        part_size = choose_part_size(reader.size, 16 * MIB)
        count = count_parts(reader.size, part_size)
        # The parts' CRCs are unknown without reading them, so the upload must not declare any.
        upload = store.begin(target, count, Features("md5"), copying=True)

        def copy_part(index: int) -> None:
            offset = index * part_size
            size = min(part_size, reader.size - offset)
            origin = reader.version and StoredRange(source, reader.version, offset)
            if not (origin and upload.copy(Part(index + 1, offset, size, 0, ()), origin)):
                data = reader.read(offset, size)
                upload.write(Part(index + 1, offset, size, crc32(data), [memoryview(data)]), lambda size: None)

        try:
            with ThreadPoolExecutor(4 if upload.parallel else 1) as pool:
                list(pool.map(copy_part, range(count)))
            upload.commit()
        except CheckpointError:
            discard(store, upload)
            raise
