"""Give CPU ranks what older torch leaves out, and what jobs on GPUs do not need."""

import torch
from packaging.version import Version

IS_OLD = Version(torch.__version__) < Version("2.7")

if not hasattr(torch.cpu.Stream, "record_event"):  # for FSDP2
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *arguments: None


def _copy_unversioned(*arguments, out, copy=torch.split_with_sizes_copy, **keywords):
    """On the CPU, autograd would take FSDP2's second gather of a weight for a change to it."""
    copy(*arguments, out=[tensor.data for tensor in out], **keywords)


if IS_OLD:
    torch.split_with_sizes_copy = _copy_unversioned
    # On several ranks, Hugging Face's Trainer loads its optimizer to "cpu:0".
    torch.serialization.register_package(11, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
