"""Send one file from this process, for commands that have no training to keep out of the way of."""

import uuid
from collections.abc import Callable
from dataclasses import replace

from ..settings import Settings
from ..storage import urls
from ..storage.base import Features, Store
from ..storage.heartbeat import Heartbeat
from .sources import Content
from .transfer import Shared, Throttle, Transfer


def send(
    store: Store,
    features: Features,
    url: str,
    content: Content,
    settings: Settings,
    tick: Callable[[int], object] = lambda size: None,
    before_commit: Callable[[], object] = lambda: None,
) -> None:
    shared = Shared(replace(settings, reuse=False), Throttle(settings.bandwidth))
    transfer = Transfer(shared, store, features, url, content, on_progress=tick)
    heartbeat = Heartbeat(store, urls.parent(url), uuid.uuid4().hex, [url])
    try:
        transfer.send()
        before_commit()
        transfer.commit()
    finally:
        transfer.abort()
        heartbeat.stop(transfer.left_litter)
