"""The note that this package leaves in a zip's comment, where stock readers ignore it."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from ..errors import CorruptCheckpointError

FORMAT_VERSION = 1
_PREFIX = b"lightning-async-ckpt "


@dataclass(frozen=True, slots=True)
class Stamp:
    save_id: str
    step: int | None
    taken: float
    author: str | None = None  # tells the callbacks that share a folder apart

    def fields(self) -> dict[str, Any]:
        fields = {"format": FORMAT_VERSION, "id": self.save_id, "step": self.step, "taken": self.taken}
        return fields | ({"author": self.author} if self.author else {})

    def comment(self) -> bytes:
        return _PREFIX + json.dumps(self.fields()).encode()

    @classmethod
    def from_fields(cls, fields: dict[str, Any], url: str) -> "Stamp":
        """Raises CorruptCheckpointError for a newer format, and KeyError, TypeError or ValueError for nonsense."""
        version = fields["format"]
        if type(version) is int and version > FORMAT_VERSION:
            raise CorruptCheckpointError(
                f"{url} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade lightning-async-ckpt."
            )
        save_id, step, taken = fields["id"], fields["step"], float(fields["taken"])
        if version != FORMAT_VERSION or not re.fullmatch(r"[\w-]{1,64}", save_id) or not math.isfinite(taken):
            raise ValueError("bad format, id or time")
        if step is not None and type(step) is not int:
            raise ValueError("bad step")
        author = fields.get("author")
        return cls(save_id, step, taken, author if isinstance(author, str) else None)

    @classmethod
    def from_comment(cls, comment: bytes, url: str) -> "Stamp | None":
        """None for a file that another program wrote."""
        if not comment.startswith(_PREFIX):
            return None
        return cls.from_fields(json.loads(comment[len(_PREFIX) :]), url)
