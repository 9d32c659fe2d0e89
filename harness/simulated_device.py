"""An asynchronous device without a GPU, behind the interface of `snapshot/devices.py`.

It proves nothing about a driver.
Every tensor counts as the device's, unless `to_host` made it. Streams are queues, and each order of running them that
their events allow must give the same checkpoint. The two extremes are tried:

- "late": training's stream runs at once, and the side stream only when something waits for it.
- "early": the side stream runs at once, and training's only when something waits for it. Real torch code cannot be held
  back, so after each optimizer step a kernel is queued that declares its writes. A copy that overtakes it reads poison.

There is one copy engine, on a virtual clock, and an allocator that caches. Freed sources are poisoned, and a copy that
is not `blocking` must lie in one registered range. Memory comes from the real device's own `uninitialized`, and what
torch fills there, as it does in deterministic mode, is filled by a kernel on the side stream.
"""

import ctypes
import sys
import threading
import time
import weakref
from collections import deque
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_async_ckpt._util.frames import frame_of
from lightning_async_ckpt.core import lifecycle
from lightning_async_ckpt.snapshot import devices

ORDERS = ("late", "early")
HOST_RATE, DEVICE_RATE = 50e9, 1500e9  # bytes a second
POISON = 0xA5


class DeviceError(RuntimeError):
    """What a driver would refuse."""


class Event:
    """The end of one piece of work in a stream."""

    def __init__(self, stream, action=None, writes=()):
        self.stream, self.action, self.writes = stream, action, writes
        self.time, self.step, self.done = stream.time, stream.device.steps, False

    def synchronize(self):
        self.stream.device.await_event(self)

    def elapsed_time(self, end):
        if not (self.done and end.done):
            raise DeviceError("an event has not completed")
        return (end.time - self.time) * 1000


class Stream:
    def __init__(self, device):
        self.device, self.queue, self.time = device, deque(), 0.0

    def add(self, seconds=0.0, action=None, writes=(), not_before=0.0):
        device = self.device
        with device.lock:
            issued = device.now if device.is_training_thread() else 0.0
            self.time = max(self.time, issued, not_before) + seconds
            self.queue.append(event := Event(self, action, writes))
            runs_at_once = self is device.side if device.order == "early" else self is not device.side
            # Real torch code follows on the default stream, unseen. On any other, only a kernel can tell.
            if runs_at_once and (seconds or self in (device.side, device.default)):
                self.run_until(event)
            return event

    def run_until(self, event):
        with self.device.lock:
            while not event.done:
                due = self.queue.popleft()
                if due.action:
                    due.action()
                due.action, due.done = None, True
            self.device.lock.notify_all()

    def wait_event(self, event):
        self.add(action=lambda: event.stream.run_until(event), not_before=event.time)

    def synchronize(self):
        self.add().synchronize()


class _Fills(TorchDispatchMode):
    """Notes the memory that the block's kernels would write, which may also be those of a finalizer."""

    def __init__(self):
        super().__init__()
        self.written = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result, name = operation(*arguments, **keywords or {}), operation.overloadpacket.__name__
        fills = torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory
        if type(result) is torch.Tensor and (fills if "empty" in name or name == "resize_" else name != "set_"):
            self.written |= {result.untyped_storage()} if result.numel() else set()
        return result


class SimulatedDevice:
    """It is its own platform. Make it on the training thread."""

    def __init__(self, order="late", memory=8 << 30):
        self.order, self.lock, self._trainer = order, threading.Condition(), threading.get_ident()
        self.now, self.steps, self._engine_free_at = 0.0, 0, 0.0
        self.side, self.default = Stream(self), Stream(self)
        self._current = self.default
        self._host, self._pinned = weakref.WeakSet(), weakref.WeakSet()
        self.registered, self.refusals, self.registered_by_trainer = {}, 0, 0
        self._relaxed, self._broken_capture, self._waiters = threading.local(), None, 0
        self.memory, self.has_statistics = memory, True
        self._cached = self._ever_reserved = 0
        self._clones = weakref.WeakSet()
        self.queued_bytes = self.blocking_bytes = self.offloaded_bytes = self.cloned_bytes = 0
        self.drained = []  # the bytes that each `item` or `synchronize` had to wait for

    @contextmanager
    def installed(self):
        def after_step(optimizer, *arguments):
            state = getattr(optimizer.state, "state", optimizer.state)  # past the package's own stand-in
            tensors = [p for group in optimizer.param_groups for p in group["params"]]
            tensors += [value for values in state.values() for value in values.values()]
            tensors = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors if torch.is_tensor(tensor)]
            self.launch(0.01, writes=[_span(tensor.untyped_storage()) for tensor in tensors])
            self.steps += 1

        with mock.patch.object(devices, "platform", self), register_optimizer_step_post_hook(after_step):
            try:
                yield self
            finally:
                lifecycle.close_parked()  # its arena is pinned for this device alone

    # What training does.

    def is_training_thread(self):
        return threading.get_ident() == self._trainer

    def launch(self, seconds, action=None, writes=()):
        return self._current.add(seconds, action, writes)

    @contextmanager
    def stream(self, stream):
        with mock.patch.object(self, "_current", stream):
            yield

    def synchronize(self):
        """Of the whole device, and also what `.item()` comes to: the one copy engine first drains what it has."""
        with self.lock:
            self.drained.append(self.queued_bytes)
            for stream in (self.side, self._current):
                stream.synchronize()

    item = synchronize

    def to_host(self, tensor, non_blocking=False):
        copy = torch.empty_like(tensor)
        self._host.add(copy.untyped_storage())
        if non_blocking:
            self._pinned.add(copy.untyped_storage().fill_(POISON))
            self.launch(tensor.nbytes / HOST_RATE, lambda: copy.copy_(tensor))
            return copy
        self._current.synchronize()
        self.offloaded_bytes += tensor.nbytes
        return copy.copy_(tensor.detach())

    @contextmanager
    def noticing_offloads(self):
        """In the block, moving a tensor to the CPU makes a copy there, as it would from a GPU."""
        from torch.distributed._shard.sharded_tensor import ShardedTensor

        def cpu(tensor, *arguments, **keywords):
            if hasattr(tensor, "local_shards"):
                for shard in tensor.local_shards():
                    shard.tensor = cpu(shard.tensor)
                return tensor
            if hasattr(tensor, "to_local"):
                local, layout = cpu(tensor.to_local()), {"shape": tensor.shape, "stride": tensor.stride()}
                return type(tensor).from_local(local, tensor.device_mesh, tensor.placements, **layout)
            return self.to_host(tensor) if tensor.ndim and self.device_of(tensor.untyped_storage()) else tensor

        def to(tensor, *arguments, **keywords):
            # Other code moves tensors to the training device, which here is called "cpu" too.
            is_offload = sys._getframe(1).f_globals["__name__"].endswith("_state_dict_utils")
            return (
                cpu(tensor)
                if is_offload and arguments[:1] == (torch.device("cpu"),)
                else stock_to(tensor, *arguments, **keywords)
            )

        stock_to = torch.Tensor.to
        with ExitStack() as stack:
            for owner, name, method in (
                (torch.Tensor, "cpu", cpu),
                (ShardedTensor, "cpu", cpu),
                (torch.Tensor, "to", to),
            ):
                stack.enter_context(mock.patch.object(owner, name, method))
            yield

    def use_memory(self, size):
        """A step's peak. The allocator keeps it cached afterwards."""
        if size + sum(clone.nbytes() for clone in self._clones) > self.memory:
            raise torch.OutOfMemoryError("the simulated device is out of memory")
        self._ever_reserved += max(0, size - self._cached)
        self._cached = max(self._cached, size)

    def empty_cache(self):
        self._cached = 0

    @contextmanager
    def capturing(self):
        """A graph capture in torch's default mode, which another thread's unsafe call breaks."""
        self._broken_capture = broken = []
        yield
        self._broken_capture = None
        if broken:
            raise DeviceError(f"{broken[0]} broke the capture")

    def await_background(self, seconds=30):
        """Return once a background thread has queued all that it will, and waits for the device."""
        with self.lock:
            return self.lock.wait_for(lambda: self._waiters, seconds)

    # The platform.

    def device_at(self, device):
        return self

    def device_of(self, storage):
        is_pickle = not storage.resizable() and storage.nbytes() < 16 << 10  # of the state's skeleton
        return None if is_pickle or storage in self._host else self

    def current_device(self):
        return self

    def is_pinned(self, storage):
        return storage in self._pinned

    # The device.

    def current_stream(self):
        return self._current if self.is_training_thread() else self.default

    def record(self, stream):
        return stream.add()

    def copy(self, stream, target, source, blocking=False):
        size, to, start, owner = (
            source.nbytes,
            target.data_ptr(),
            source.data_ptr(),
            weakref.ref(source.untyped_storage()),
        )
        if target.untyped_storage() in self._clones:
            # Real torch code will change the source before this runs, though it comes later in the stream.
            is_settled = not any(event.action and not event.writes for event in stream.queue)
            data = source.clone() if is_settled else source
            self.cloned_bytes += size
            stream.add(size / DEVICE_RATE, lambda: target.copy_(data), writes=[(to, to + size)])
            return
        if not (blocking or any(0 <= to - at <= length - size for at, length in list(self.registered.items()))):
            raise DeviceError("an asynchronous copy goes beyond one registered range")

        def transfer():
            self.queued_bytes -= size
            pending = (span for event in self.default.queue for span in event.writes if event.step <= step)
            if (
                owner() is None
                or not owner().nbytes()
                or any(low < start + size and start < high for low, high in pending)
            ):
                ctypes.memset(to, POISON, size)
            else:
                ctypes.memmove(to, start, size)

        with self.lock:
            step = self.steps if self.order == "early" else -1
            self.queued_bytes += size
            event = stream.add(size / HOST_RATE, transfer, not_before=self._engine_free_at)
            self._engine_free_at = event.time
        if blocking:
            self.blocking_bytes += size
            event.synchronize()

    def await_event(self, event):
        self._unsafe_call("waiting for an event")
        with self.lock:
            if self.is_training_thread():
                self.now = max(self.now, event.time)
            elif not event.done and event.stream is self.side:
                self._wait_as_long_as_possible(event)
            event.stream.run_until(event)

    def _wait_as_long_as_possible(self, event):
        """Until training has made a step, or can go no further by itself."""
        started = moved = time.monotonic()
        self._waiters += 1
        self.lock.notify_all()
        while not event.done and self.steps <= event.step:
            frame, now = frame_of(self._trainer), time.monotonic()
            if frame and frame.f_code.co_filename != threading.__file__:
                moved = now
            if now - moved > 0.1 or now - started > 5:
                break
            self.lock.wait(0.01)
        self._waiters -= 1

    def allocate(self, size):
        if self._cached + sum(clone.nbytes() for clone in self._clones) + size > self.memory:
            return None
        with _Fills() as fills:
            tensor = devices.uninitialized(size, torch.device("cpu"))
        tensor.fill_(POISON)
        if tensor.untyped_storage() in fills.written:
            self.side.add(size / DEVICE_RATE, lambda: tensor.fill_(0xFF))
        self._clones.add(tensor.untyped_storage())
        self._ever_reserved += size
        return tensor

    def capacity(self):
        return self.memory

    def ever_reserved(self):
        return self._ever_reserved if self.has_statistics else None

    def register(self, address, size):
        self._unsafe_call("registering memory")
        self.registered_by_trainer += size * self.is_training_thread()
        if self.refusals:
            self.refusals -= 1
            return False
        self.registered[address] = size
        return True

    def unregister(self, address):
        self._unsafe_call("unregistering memory")
        del self.registered[address]

    @contextmanager
    def in_background(self):
        with mock.patch.object(self._relaxed, "is_set", True, create=True):
            yield

    def _unsafe_call(self, what):
        if self._broken_capture is not None and not getattr(self._relaxed, "is_set", False):
            self._broken_capture.append(what)


def _span(storage):
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def hook_deepspeed(device):
    """DeepSpeed's CPU accelerator does nothing where its CUDA one synchronises the whole device."""
    import deepspeed

    return mock.patch.object(deepspeed.get_accelerator(), "synchronize", lambda *arguments: device.synchronize())
