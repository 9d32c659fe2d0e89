"""Take DeepSpeed's files as it hands them to its checkpoint engine, and give them back on load."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine

from .. import catalog, ranks
from ..errors import CheckpointError
from ..patching import shadowed, wrap
from ..restore import loader
from ..saver import Place, Saver
from ..sharded import layout
from ..sharded.rendezvous import Shard
from ..snapshot.capture import Capture
from ..snapshot.fence import Guard, state_tensors
from ..snapshot.ownership import Ownership, Regions, bytes_of
from ..storage import urls
from ..ticket import Ticket
from ..units import MIB
from . import internals, universal

_ATTRIBUTE = "_async_checkpoints"
_PARTITION = re.compile(r"zero_pp_rank_\d+_mp_rank_00_optim_states\.pt$")


class _Seam(CheckpointEngine):
    """Not "decoupled": DeepSpeed would then commit, and wait, inside the next step."""

    def __init__(self, load: Callable[[str], Any] | None = None, frozen: Regions | None = None) -> None:
        super().__init__()
        self.captures: dict[str, Capture] = {}
        self._load, self._frozen = load, frozen

    def create(self, info: Any) -> None:
        """The save starts once all of its files are known."""

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """The uploader makes what folders the store needs."""

    def save(self, state_dict: Any, path: str) -> None:
        self.captures[path] = Capture.of(state_dict, self._frozen)

    def load(self, path: str, map_location: Any = None) -> Any:
        assert self._load
        return self._load(path)

    def commit(self, info: Any) -> bool:
        return True


class AttachedEngine:
    def __init__(self, engine: Any, saver: Saver) -> None:
        internals.refuse_unsafe_config(internals.config_of(engine))
        self._engine, self._saver = engine, saver
        self._save = engine.save_checkpoint
        self._guard: Guard | None = None

    @classmethod
    def of(cls, engine: Any, saver: Saver) -> "AttachedEngine":
        attached: AttachedEngine | None = vars(engine).get(_ATTRIBUTE)
        if attached is None or attached._saver is not saver:
            attached = vars(engine)[_ATTRIBUTE] = cls(engine, saver)
        return attached

    def _parameters(self) -> list[torch.Tensor]:
        return [getattr(p, "ds_tensor", p) for p in self._engine.module.parameters()]

    def expected_size(self, consolidated: bool = False) -> int:
        engine, parameters = self._engine, list(self._engine.module.parameters())
        weights = sum(getattr(p, "ds_numel", p.numel()) * p.element_size() for p in parameters)
        if consolidated:
            return int(weights + MIB)
        masters = internals.master_weights(engine)
        inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
        state = bytes_of(state_tensors(inner)) if hasattr(inner, "state") else 0
        if masters is None:
            return weights + (state or 2 * weights) + MIB if engine.global_rank == 0 else MIB
        # Under stage 3 the module's weights are not saved, apart from frozen ones.
        frozen = bytes_of(local for p, local in zip(parameters, self._parameters(), strict=True) if not p.requires_grad)
        module = frozen if engine.zero_optimization_partition_weights() else weights * (engine.global_rank == 0)
        return int(module + bytes_of(masters) + (state or 2 * bytes_of(masters)) + MIB)

    def deferrable(self, guard: Guard) -> tuple[list[Any], list[torch.Tensor]]:
        """The optimizers to arm `guard` on, and the tensors that nothing changes before its fence."""
        masters = internals.master_weights(self._engine)
        inner = self._engine.optimizer if masters is None else self._engine.optimizer.optimizer
        if not guard.can_guard(inner):
            return [], []
        if masters is not None:
            if self._guard is None:
                for owner, name in internals.writers(self._engine):
                    wrap(owner, name, self._behind_fence)
            self._guard = guard
        # Without mixed precision, a partition may be the module's own weights.
        weights = Regions(self._parameters())
        masters = [master for master in masters or () if not weights.covers(master.untyped_storage())]
        return [inner], [*masters, *state_tensors(inner)]

    def _behind_fence(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        assert self._guard
        self._guard.fence()
        return original(*arguments, **keywords)

    def collect(
        self, place: Place, tag: Any = None, save_latest: bool = True, **keywords: Any
    ) -> Callable[[Ownership, int | None], Ticket]:
        """Run DeepSpeed's `save_checkpoint`, on every rank. Returns the function that starts saving its files."""
        started, engine = time.perf_counter(), self._engine
        tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        if not urls.is_safe_name(tag) or "/" in tag:
            raise CheckpointError(f"The tag {tag!r} cannot be a folder's name. Use letters, digits, '-' and '_'.")
        pairs = zip(engine.module.parameters(), self._parameters(), strict=True)
        seam = _Seam(frozen=Regions(local for parameter, local in pairs if not parameter.requires_grad))
        # DeepSpeed copies its recovery scripts by itself, so it gets a folder to put them in.
        with tempfile.TemporaryDirectory(prefix="async-ckpt-") as scratch, shadowed(engine, checkpoint_engine=seam):
            self._save(scratch, tag=tag, save_latest=False, **keywords)
            written = [path for path in Path(scratch).rglob("*") if path.is_file()]
            if strays := [path.name for path in written if path.suffix != ".py"]:
                raise CheckpointError(f"DeepSpeed wrote {strays[0]} by itself, so this save cannot be overlapped.")
            scripts = {path.name: path.read_bytes() for path in written}
        folder = os.path.join(scratch, tag)
        files = {os.path.relpath(path, folder): [capture] for path, capture in seam.captures.items()}
        shard = Shard(ranks.rank(), ranks.world_size(), "deepspeed", tag, save_latest, scripts)
        return lambda ownership, step: self._saver.save_shard(
            files, place, shard, step=step, ownership=ownership, started=started
        )

    def full_weights(self) -> Any:
        """On every rank. Rank 0 gets the module's state dict, in the precision that it trains in."""
        if self._engine.has_moe_layers:
            raise CheckpointError("Experts live on different ranks, so a MoE model needs a sharded checkpoint.")
        if self._engine.zero_optimization_partition_weights():
            return internals.gather_zero3_weights(self._engine)
        return self._engine.module.state_dict()

    def adopt_module_weights(self) -> None:
        """Without this, the first step would put back the fp32 weights from before the load."""
        if hasattr(self._engine.optimizer, "refresh_fp32_params"):
            self._engine.optimizer.refresh_fp32_params()

    @contextmanager
    def restoring(self, url: str, tag: str | None, with_optimizer: bool) -> Iterator[str]:
        """On every rank. Yields a local folder on which DeepSpeed's `load_checkpoint` reads from the store."""
        engine, saver = self._engine, self._saver
        store = saver.store(url)
        found = ranks.from_first(lambda: catalog.find_deepspeed(store, url, tag))
        assert found.folder
        names = [urls.relative(file.url, found.folder) for file in found.files]
        partitions = sum(bool(_PARTITION.search(name)) for name in names)
        resized = engine.zero_optimization() and partitions not in (0, engine.seq_dp_world_size)
        if resized or any(name.startswith("zero/") for name in names):
            with (
                universal.converted(store, found, saver.settings.concurrency) as local,
                internals.universal_mode(engine),
            ):
                yield local
            return

        def fetch(name: str) -> Any:
            assert found.folder
            return loader.load(
                store,
                urls.join(found.folder, name),
                "cpu",
                weights_only=False,  # as DeepSpeed loads them: they hold its own classes
                concurrency=saver.settings.concurrency,
                tier=saver.tier,
                save_id=found.stamp.save_id if found.stamp else None,
            )

        # Ahead of DeepSpeed's collectives, so that a bad file on one rank stops them all.
        own = [name for name in internals.own_files(engine, with_optimizer) if name in names]
        loaded = ranks.together(lambda: {name: fetch(name) for name in own})
        with tempfile.TemporaryDirectory(prefix="async-ckpt-") as stand_in:
            # DeepSpeed looks for its files on the local disk, so empty ones stand in for them.
            folder = Path(stand_in, layout.LIGHTNING_TAG)
            for name in filter(urls.is_safe_name, names):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).touch()
            Path(stand_in, layout.LATEST).write_text(layout.LIGHTNING_TAG)

            def load(path: str) -> Any:
                name = os.path.relpath(path, folder)
                return loaded[name] if name in loaded else fetch(name)

            with shadowed(engine, checkpoint_engine=_Seam(load)):
                yield stand_in
