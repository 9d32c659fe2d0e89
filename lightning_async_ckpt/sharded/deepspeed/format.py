"""Take DeepSpeed's files as it hands them to its checkpoint engine, and give them back on load."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine

from lightning_async_ckpt._util.patching import shadowed, wrap
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt._util.units import MIB
from lightning_async_ckpt.checkpointer.saving.fence import Guard, state_tensors
from lightning_async_ckpt.checkpointer.saving.state import ShardedFormat
from lightning_async_ckpt.core.saver import Saver
from lightning_async_ckpt.distributed.ranks import Ranks
from lightning_async_ckpt.distributed.shared_reads import fetch_together
from lightning_async_ckpt.errors import CheckpointError
from lightning_async_ckpt.format import catalog, styles
from lightning_async_ckpt.format.manifest import Shard
from lightning_async_ckpt.restore import loader
from lightning_async_ckpt.snapshot.capture import Capture, RankFiles
from lightning_async_ckpt.snapshot.ownership import Regions, bytes_of
from lightning_async_ckpt.storage import urls

from . import internals, universal
from .consolidate import consolidate
from .reshard import reshard
from .weights import load_full_weights

_PARTITION = re.compile(r"zero_pp_rank_\d+_mp_rank_00_optim_states\.pt$")


def _moments_in(saved: Any) -> list[torch.Tensor]:
    """Of an optimizer without ZeRO. For a MoE model, DeepSpeed saves clones of them."""
    state = saved.get("optimizer_state_dict", saved).get("state", {}) if isinstance(saved, dict) else {}
    return [value for own in state.values() for value in own.values() if isinstance(value, torch.Tensor) and value.ndim]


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
        self.captures[path] = Capture.of(state_dict, self._frozen, Regions(_moments_in(state_dict.get("optimizer"))))

    def load(self, path: str, map_location: Any = None) -> Any:
        assert self._load
        return self._load(path)

    def commit(self, info: Any) -> bool:
        return True


class DeepSpeedFormat(ShardedFormat):
    def __init__(self, engine: Callable[[], Any], device: torch.device, consolidates: bool = False) -> None:
        """Lightning makes the `engine` only after its set-up."""
        super().__init__(lambda: [engine().module], lambda: [self._inner_optimizer()], device)
        self._get_engine, self.is_sharded = engine, not consolidates
        self._fenced: ExitStack | None = None

    @property
    def _engine(self) -> Any:
        return self._get_engine()

    def _inner_optimizer(self) -> Any:
        optimizer = self._engine.optimizer
        return optimizer if internals.master_weights(self._engine) is None else optimizer.optimizer

    def _parameters(self) -> list[torch.Tensor]:
        return [getattr(p, "ds_tensor", p) for p in self.parameters()]

    def frozen(self) -> Regions:
        pairs = zip(self.parameters(), self._parameters(), strict=True)
        return Regions(local for parameter, local in pairs if not parameter.requires_grad)

    def schedulers(self) -> list[Any]:
        return [self._engine.lr_scheduler] if self._engine.lr_scheduler else []

    def trained(self) -> list[torch.Tensor]:
        """Stage 3 shows its fp32 partitions to the optimizer only during a step, and pads each parameter in them."""
        masters = internals.master_weights(self._engine)
        if masters is None or not self._engine.zero_optimization_partition_weights():
            return super().trained()
        state = self._inner_optimizer().state
        return [
            flat[start:end]
            for master, ranges in zip(masters, internals.unpadded_ranges(self._engine), strict=True)
            for flat in (master, *state.get(master, {}).values())
            if isinstance(flat, torch.Tensor) and flat.shape == master.shape
            for start, end in ranges
        ]

    def expected_size(self) -> int:
        engine, parameters = self._engine, self.parameters()
        weights = sum(getattr(p, "ds_numel", p.numel()) * p.element_size() for p in parameters)
        if not self.is_sharded:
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

    def watch(self, guard: Guard) -> None:
        super().watch(guard)
        if self._fenced is None and internals.master_weights(self._engine) is not None:

            def behind_fence(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
                guard.fence()
                return original(*arguments, **keywords)

            self._fenced = ExitStack()
            for owner, name in internals.writers(self._engine):
                self._fenced.callback(wrap(owner, name, behind_fence))

    def close(self) -> None:
        if self._fenced:
            self._fenced.close()
        self._fenced = None

    def deferrable(self, guard: Guard) -> tuple[list[Any], list[torch.Tensor]]:
        optimizers, tensors = super().deferrable(guard)
        # Without mixed precision, a partition may be the module's own weights.
        weights, masters = Regions(self._parameters()), internals.master_weights(self._engine) if optimizers else None
        return optimizers, [
            *(master for master in masters or () if not weights.covers(master.untyped_storage())),
            *tensors,
        ]

    def folder_for(self, tag: Any) -> str:
        name = f"global_step{self._engine.global_steps}" if tag is None else str(tag)
        if not urls.is_safe_name(name) or "/" in name:
            raise CheckpointError(f"The tag {name!r} cannot be a folder's name. Use letters, digits, '-' and '_'.")
        return name

    def collect(self, ranks: Ranks, tag: Any = None, save_latest: bool = True, **keywords: Any) -> RankFiles:
        engine, tag = self._engine, self.folder_for(tag)
        seam = _Seam(frozen=self.frozen())
        # DeepSpeed copies its recovery scripts by itself, so it gets a folder to put them in.
        with tempfile.TemporaryDirectory(prefix="async-ckpt-") as scratch, shadowed(engine, checkpoint_engine=seam):
            with internals.leaving_frozen_parameters_in_place(engine):
                # From the class, since the engine's own attribute leads here.
                type(engine).save_checkpoint(engine, scratch, tag=tag, save_latest=False, **keywords)
            written = [path for path in Path(scratch).rglob("*") if path.is_file()]
            if strays := [path.name for path in written if path.suffix != ".py"]:
                raise CheckpointError(f"DeepSpeed wrote {strays[0]} by itself, so this save cannot be overlapped.")
            scripts = {path.name: path.read_bytes() for path in written}
        folder = os.path.join(scratch, tag)
        files = {os.path.relpath(path, folder): [capture] for path, capture in seam.captures.items()}
        return RankFiles(files, Shard(ranks.rank, ranks.count, styles.DEEPSPEED.name, tag, save_latest, scripts))

    def full_weights(self) -> Any:
        """On every rank. Rank 0 gets the module's state dict, in the precision that it trains in."""
        if self._engine.has_moe_layers:
            raise CheckpointError("Experts live on different ranks, so a MoE model needs a sharded checkpoint.")
        if self._engine.zero_optimization_partition_weights():
            return internals.gather_zero3_weights(self._engine)
        return self._engine.module.state_dict()

    def load_full_weights(self, weights: Any, strict: bool, wants_optimizer: bool) -> None:
        """On every rank."""
        load_full_weights(self._engine, weights, strict)
        self.adopt_module_weights(wants_optimizer)

    def adopt_module_weights(self, wants_optimizer: bool = True) -> None:
        """Without this, the first step would put back the fp32 weights from before the load."""
        if hasattr(self._engine.optimizer, "refresh_fp32_params"):
            self._engine.optimizer.refresh_fp32_params()
        if wants_optimizer and self._engine.global_rank == 0:
            log.warning("A consolidated checkpoint has no optimizer state, so the optimizer starts afresh.")

    @contextmanager
    def restoring(
        self, saver: Saver, ranks: Ranks, url: str, *, tag: str | None = None, with_optimizer: bool = True, **_: Any
    ) -> Iterator[str]:
        engine, sources = self._engine, saver.sources(url)
        store = sources.store
        found = ranks.from_first(lambda: catalog.find_deepspeed(store, url, tag))
        assert found.folder
        names = [urls.relative(file.url, found.folder) for file in found.files]
        partitions = sum(bool(_PARTITION.search(name)) for name in names)
        resized = engine.zero_optimization() and partitions not in (0, engine.seq_dp_world_size)
        is_universal = any(name.startswith("zero/") for name in names)
        save_id = found.stamp.save_id if found.stamp else None
        loaded = reshard(ranks, sources, found, engine, with_optimizer) if resized and not is_universal else {}
        if loaded is None or is_universal:
            with (
                universal.converted(ranks, store, found, saver.settings.concurrency) as local,
                internals.universal_mode(engine),
            ):
                yield local
                universal.load_untrained(engine, local)
            return
        if resized:
            names = [name for own in ranks.gather(internals.own_files(engine, True)[:2]) for name in own]

        def fetch(name: str) -> Any:
            assert found.folder
            # Not `weights_only`, as DeepSpeed loads them: they hold its own classes.
            return loader.load(sources, urls.join(found.folder, name), "cpu", False, save_id)

        # Ahead of DeepSpeed's collectives, so that a bad file on one rank stops them all.
        own = [name for name in internals.own_files(engine, with_optimizer) if name in names and name not in loaded]
        needs = ranks.gather(own)
        for name in dict.fromkeys(name for names_needed in needs for name in names_needed):
            file, readers = urls.join(found.folder, name), [rank for rank, need in enumerate(needs) if name in need]
            if buffers := fetch_together(ranks, sources, file, readers, save_id):
                loaded[name] = buffers.unpickle(file, "cpu", False)
        loaded |= ranks.together(lambda: {name: fetch(name) for name in own if name not in loaded})
        for state in loaded.values() if resized else ():
            if "dp_world_size" in state:
                state["dp_world_size"] = engine.seq_dp_world_size
        with tempfile.TemporaryDirectory(prefix="async-ckpt-") as stand_in:
            # DeepSpeed looks for its files on the local disk, so empty ones stand in for them.
            folder = Path(stand_in, styles.LIGHTNING_TAG)
            for name in filter(urls.is_safe_name, names):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).touch()
            Path(stand_in, styles.LATEST).write_text(styles.LIGHTNING_TAG)

            def load(path: str) -> Any:
                name = os.path.relpath(path, folder)
                return loaded[name] if name in loaded else fetch(name)

            def full_weights() -> Any:
                return consolidate(store, found, torch.float32, lambda size: None)[0]

            with shadowed(engine, checkpoint_engine=_Seam(load)), internals.reading_full_weights_with(full_weights):
                yield stand_in
