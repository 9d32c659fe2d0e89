"""Training scripts that a seed composes from loaders, schedulers, Lightning's callbacks and the Trainer's arguments."""

import math
import random
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch import callbacks as shipped
from lightning.pytorch.loggers import Logger
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MetricCollection, MinMaxMetric, SumMetric
from torchmetrics.wrappers import Running

WIDTH = 6
HAS_2_6 = hasattr(shipped, "EMAWeightAveraging")
clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)  # a training step takes a second


def ranks_of(seed):
    return {7: 2, 19: 3}.get(seed % 30, 1)


def draw(seed):
    """A script, as plain values. It leaves out what stock Lightning refuses, or cannot run on several ranks."""

    rng, ranks = random.Random(seed), ranks_of(seed)

    def one_in(count):
        return rng.randrange(count) == 0

    script = SimpleNamespace(ranks=ranks, batches=rng.randint(3, 6), norm=one_in(2), manual=one_in(4))
    script.loader = rng.choice(("shuffled", "shuffled", "generator", "weighted", "two", "iterable", "stateful"))
    script.validation = rng.choice(("one", "one", "two", "uneven", "none"))
    script.workers, script.validation_workers = (rng.choice((*[None] * 14, "fresh", "persistent")) for _ in range(2))
    script.scheduler = rng.choice((None, "step", "epoch", "one_cycle", "plateau", "step_plateau"))
    script.hooks = one_in(2)
    script.options = options = {"max_epochs": rng.randint(2, 4), "log_every_n_steps": rng.randint(1, 2)}
    choices = {
        "accumulate_grad_batches": (2, 3),
        "check_val_every_n_epoch": (2, None),
        "val_check_interval": (1, 2, 3),
        "num_sanity_val_steps": (1, 2),
        "reload_dataloaders_every_n_epochs": (1, 2),
        "limit_train_batches": (3,),
        "limit_val_batches": (2,),
        "max_steps": (5, 8, 12),
        "min_epochs": (2, 3),
        "min_steps": (7,),
        "gradient_clip_val": (0.1,),
        "precision": ("64-true", "bf16-mixed", "bf16-true"),
    }
    options |= {name: rng.choice(values) for name, values in choices.items() if one_in(4)}
    rare = {"overfit_batches": 3, "max_time": {"seconds": rng.randint(4, 12)}, "enable_progress_bar": True}
    options |= {name: value for name, value in rare.items() if one_in(10)}
    if options.get("check_val_every_n_epoch", 1) is None:
        options["val_check_interval"] = rng.choice((2, 4, 5))
    elif script.loader != "iterable" and one_in(8):
        options["val_check_interval"] = rng.choice((0.5, {"seconds": 3} if HAS_2_6 else 0.4))
    script.callbacks = rng.sample(list(CALLBACKS), rng.randint(0, 4))
    # Each of these takes over the weights or the optimizer. Twelve seeds in a row have them all.
    exclusive = [*EXCLUSIVE, *[None] * 6][seed % 12] if ranks == 1 else rng.choice((None, None, *ON_RANKS))
    script.callbacks += [exclusive] if exclusive in EXCLUSIVE else []
    script.manual &= exclusive in (None, "swapping")
    rng.shuffle(script.callbacks)
    script.checkpoints = rng.sample(list(CHECKPOINTS), rng.randint(0, 2))
    script.number = rng.randrange(1 << 16)
    _make_valid(script)
    return script


def _make_valid(script):
    options, names = script.options, script.callbacks
    if not HAS_2_6 and "rate" in names:  # its search would use up the first epoch's data
        script.loader = script.loader.replace("iterable", "shuffled")
    if script.ranks > 1:
        options.pop("enable_progress_bar", None)  # it computes metrics on rank 0 alone
        script.loader = script.loader.replace("weighted", "shuffled").replace("stateful", "generator")
    if script.manual or "accumulation" in names:
        options.pop("accumulate_grad_batches", None)
    if script.manual:
        options.pop("gradient_clip_val", None)
        script.callbacks = [name for name in names if name not in ("accumulation", "spikes")]
    if "swa" in names or "batch_size" in names or "overfit_batches" in options:
        script.loader = "shuffled" if script.loader in ("iterable", "stateful") else script.loader
    if "rate" in names or "batch_size" in names:  # they load a checkpoint
        script.callbacks = [name for name in names if name != "spikes"]
    if "batch_size" in names:
        options["check_val_every_n_epoch"] = None if "val_check_interval" in options else 1
        options.update({"val_check_interval": 2} if "val_check_interval" in options else {})
    if script.scheduler == "one_cycle" and (script.loader == "iterable" or {"backbone", "batch_size"} & set(names)):
        script.scheduler = "step"
    if "pruning" in names and options.get("precision") == "64-true":  # its copies keep their 32 bits
        del options["precision"]
    if isinstance(options.get("val_check_interval"), dict) and {"stop_on_loss", "stop_on_score"} & set(names):
        options["val_check_interval"] = 2  # EarlyStopping fails on one that is a time
    if "backbone" in names and script.scheduler:
        script.scheduler = "plateau"  # the others know of one parameter group only


class Samples(Dataset):
    def __init__(self, count, shift=0.0):
        self.count, self.shift, self.noise = count, shift, 0.1

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return (
            torch.arange(index, index + WIDTH).sin() + self.shift + self.noise * (torch.rand(WIDTH) + random.random())
        )


class Stream(IterableDataset):
    def __init__(self, count, shift=0.0):
        self.samples = Samples(count, shift)

    def __iter__(self):
        yield from map(self.samples.__getitem__, torch.randperm(len(self.samples)).tolist())


def _workers(kind):
    return {"num_workers": 1, "persistent_workers": kind == "persistent"} if kind else {}


class Model(pl.LightningModule):
    """`journal` gets what must happen exactly once."""

    def __init__(self, script, journal):
        super().__init__()
        self.script, self.note = script, journal.append
        norm = torch.nn.BatchNorm1d(WIDTH) if script.norm else torch.nn.Identity()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), norm, torch.nn.Dropout(0.2))
        self.head = torch.nn.Linear(WIDTH, 1)
        self.lr, self.batch_size, self.temperature = 0.02, 2, 1.0
        self.automatic_optimization = not script.manual
        self.logged, self.unlogged, self.recent = MeanMetric(), CatMetric(), Running(SumMetric(), 3)
        self.collection, self.best = MetricCollection([MaxMetric(), SumMetric()]), MinMaxMetric(MeanMetric())
        self.validated, self.never_reset, self.validation_outputs = MeanMetric(), SumMetric(), []
        self.register_buffer("average", torch.zeros(()))

    def train_dataloader(self):
        script, size = self.script, self.batch_size
        shift = self.current_epoch + random.random() * bool(self.trainer.reload_dataloaders_every_n_epochs)
        samples, keywords = Samples(2 * script.batches * script.ranks, shift), _workers(script.workers)
        if script.loader == "iterable":
            return DataLoader(Stream(2 * script.batches, shift), size, **keywords)
        if script.loader == "weighted":
            sampler = WeightedRandomSampler(range(1, len(samples) + 1), len(samples))
            return DataLoader(samples, size, sampler=sampler, **keywords)
        if script.loader == "generator":
            keywords["generator"] = torch.Generator().manual_seed(1)
        loader = (StatefulDataLoader if script.loader == "stateful" else DataLoader)(
            samples, size, shuffle=True, **keywords
        )
        return [loader, DataLoader(Samples(4 * script.ranks), 2, shuffle=True)] if script.loader == "two" else loader

    def val_dataloader(self):
        kind, keywords = self.script.validation, _workers(self.script.validation_workers)
        uneven = DataLoader(Stream(4 + 4 * self.global_rank, self.current_epoch), 2, **keywords)
        even = DataLoader(Samples(6 * self.script.ranks, self.current_epoch), 2, **keywords)
        return {"two": [uneven, even], "uneven": uneven}.get(kind, even)

    def loss_of(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        if len(batch) == 1:  # which BatchNorm refuses
            batch = torch.cat([batch, -batch])
        return (self.head(self.backbone(batch)) * self.temperature - np.random.rand()).square().mean() + self.average

    def training_step(self, batch, index):
        clock.now += 1
        self.note(("step", self.current_epoch, index))
        loss = self.loss_of(batch)
        if self.script.manual:
            self._optimize(loss, index)
        value = loss.detach().float()
        self.logged(value), self.unlogged.update(value), self.recent.update(value), self.collection.update(value)
        self.log("latest", value, sync_dist=True)
        self.log("loss", value, on_step=False, on_epoch=True, sync_dist=True, batch_size=index + 1)
        self.log("mean", self.logged, on_step=False, on_epoch=True)
        return loss

    def _optimize(self, loss, index):
        """The first optimizer accumulates two batches."""
        self.manual_backward(loss)
        for optimizer in self.optimizers()[1 - index % 2 :]:
            optimizer.step()
            optimizer.zero_grad()

    def on_train_batch_end(self, outputs, batch, index):
        if self.script.hooks:
            self.average.lerp_(outputs["loss"].to(self.average) * 0 + math.sin(index), 0.1)
            self.log("after", outputs["loss"].float() + torch.rand(()))

    def on_train_epoch_start(self):
        self.note(("epoch starts", self.current_epoch))
        if not self.script.hooks:
            return
        self.temperature *= 0.9 + 0.1 * np.cos(np.random.rand())
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        if self.current_epoch == 1:
            self.backbone[2].eval()
        if dataset := getattr(self.trainer.train_dataloader, "dataset", None):
            getattr(dataset, "samples", dataset).noise = 0.2 + 0.1 * self.current_epoch

    def on_train_epoch_end(self):
        self.note(("epoch ends", self.current_epoch))
        if self.unlogged.update_called:  # Lightning 2.5.0 may end an epoch that has had no batch
            self.log_dict({"median": self.unlogged.compute().median(), "recent": self.recent.compute()})
        self.log_dict(self.collection.compute())
        self.unlogged.reset(), self.collection.reset()
        self.best.update(torch.rand(()))
        self.log("highest", self.best.compute()["max"])
        self.best.reset()

    def validation_step(self, batch, index, dataloader_idx=0):
        value = self.loss_of(batch).float()
        self.validated.update(value), self.never_reset.update(value), self.validation_outputs.append(value)
        self.log("each", value, on_step=True, on_epoch=False)
        self.log("of_loader", value, sync_dist=True, batch_size=2)
        if dataloader_idx == 0:
            self.log("validated", self.validated, add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.note(("validated", self.trainer.fit_loop.total_batch_idx, len(self.validation_outputs)))
        self.log("score", torch.stack(self.validation_outputs).mean(), sync_dist=True)
        self.log("total", self.never_reset.compute())
        self.validation_outputs.clear()

    def on_validation_end(self):
        if self.script.hooks and not self.trainer.sanity_checking:
            self.average += 0.01 * random.random()

    def configure_optimizers(self):
        if self.script.manual:
            return torch.optim.Adam(self.backbone.parameters(), self.lr), torch.optim.SGD(self.head.parameters(), 0.01)
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer, kind = torch.optim.Adam(trained, self.lr, weight_decay=0.01), self.script.scheduler
        if kind is None:
            return optimizer
        config = {"interval": "epoch" if kind in ("epoch", "plateau") else "step"}
        if "plateau" in kind:
            config |= {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0), "strict": False}
            config["monitor"] = "loss" if kind == "plateau" else "latest"
        elif kind == "one_cycle":
            config["scheduler"] = lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches + 30)
        else:
            config["scheduler"] = lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [config]


class Counting(pl.Callback):
    """Its state changes in the middle of a validation."""

    def __init__(self):
        self.batches, self.metric = torch.zeros(()), SumMetric()

    def on_validation_batch_end(self, trainer, *arguments):
        self.batches += trainer.is_global_zero
        self.metric.update(1)

    def on_train_epoch_end(self, trainer, module):
        self.log_dict(
            {"batches": self.batches.item() * trainer.is_global_zero, "counted": self.metric.sum_value.item()}
        )

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Swapping(pl.Callback):
    """It validates other weights than those that are trained, and keeps the trained ones to itself meanwhile."""

    def on_validation_start(self, trainer, module):
        self.trained = [parameter.detach().clone() for parameter in module.parameters()]
        for parameter in module.parameters():
            parameter.data.mul_(0.5)

    def on_validation_end(self, trainer, module):
        for parameter, trained in zip(module.parameters(), self.trained, strict=True):
            parameter.data.copy_(trained)


class Pruning(shipped.ModelPruning):
    def filter_parameters_to_prune(self, found=()):
        """Lightning 2.5 also finds the `weight` of a MeanMetric."""
        return [(module, name) for module, name in found if isinstance(getattr(module, name), torch.nn.Parameter)]


def _pruning(rng):
    flags = ("use_global_unstructured", "make_pruning_permanent", "use_lottery_ticket_hypothesis")
    flags += ("resample_parameters", "prune_on_train_epoch_end")
    kind = rng.choice(("l1_unstructured", "random_unstructured"))
    options = {flag: rng.random() < 0.6 for flag in flags}
    return Pruning(kind, amount=0.2, **options)


CALLBACKS = {
    "accumulation": lambda rng: shipped.GradientAccumulationScheduler({0: rng.randint(1, 2), 1: 3, 2: 2}),
    "stop_on_loss": lambda rng: shipped.EarlyStopping("loss", 0.3, 1, check_on_train_epoch_end=True),
    "stop_on_score": lambda rng: shipped.EarlyStopping("score", 0.1, rng.randint(1, 2), strict=False),
    "rates": lambda rng: shipped.LearningRateMonitor(rng.choice((None, "step", "epoch"))),
    "spikes": lambda rng: shipped.SpikeDetection(rtol=1e9),
    "throughput": lambda rng: shipped.ThroughputMonitor(lambda batch: 2, window_size=1000),
    "summary": lambda rng: shipped.ModelSummary(),
    "counting": lambda rng: Counting(),
}
EXCLUSIVE = {
    "swa": lambda rng: shipped.StochasticWeightAveraging(0.01, rng.randint(1, 2), 3, rng.choice(("cos", "linear"))),
    "swapping": lambda rng: Swapping(),
    "pruning": _pruning,
    "backbone": lambda rng: shipped.BackboneFinetuning(1, train_bn=rng.random() < 0.5),
    "rate": lambda rng: shipped.LearningRateFinder(1e-4, 0.1, 15, early_stop_threshold=None),
    "batch_size": lambda rng: shipped.BatchSizeFinder(steps_per_trial=1, init_val=3, max_trials=1),
}
if HAS_2_6:
    EXCLUSIVE["ema"] = lambda rng: shipped.EMAWeightAveraging(
        use_buffers=rng.random() < 0.5, decay=0.8, update_starting_at_epoch=rng.choice((None, 1))
    )
ON_RANKS = ("swa", "swapping", "ema")
CHECKPOINTS = {
    "epochs": {"save_top_k": -1, "save_last": True},
    "steps": {"every_n_train_steps": 2, "save_top_k": -1},
    "best": {"monitor": "latest", "save_top_k": 2, "save_on_train_epoch_end": False, "save_last": "link"},
    "deferred": {"monitor": "latest", "mode": "max", "every_n_train_steps": 3},
}


class Journal(Logger):
    name = version = "journal"

    def __init__(self, entries):
        super().__init__()
        self.entries = entries

    def log_hyperparams(self, *arguments):
        pass

    def log_metrics(self, metrics, step=None):
        if any(name.startswith("checkpoint/") for name in metrics):  # the package's own figures
            return
        timeless = {name: repr(value) for name, value in metrics.items() if not name.endswith("/time")}
        is_of_batch = any(name.startswith(("each", "validate/")) for name in metrics)
        self.entries.append(("validation batch" if is_of_batch else "logged", step, *sorted(timeless.items())))


def build(script, folder, journal, more_callbacks):
    """The Trainer and the model."""
    rng = random.Random(script.number)
    callbacks = [(CALLBACKS | EXCLUSIVE)[name](rng) for name in script.callbacks]
    callbacks += [shipped.ModelCheckpoint(f"{folder}/{name}", **CHECKPOINTS[name]) for name in script.checkpoints]
    for callback in more_callbacks:
        callbacks.insert(rng.randint(0, len(callbacks)), callback)
    options = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"num_sanity_val_steps": 0, "enable_checkpointing": bool(script.checkpoints)} | script.options
    options |= {"devices": script.ranks, "strategy": "ddp"} if script.ranks > 1 else {}
    options |= {"limit_val_batches": 0} if script.validation == "none" else {}
    trainer = pl.Trainer(callbacks=callbacks, logger=Journal(journal), default_root_dir=folder, **options)
    return trainer, Model(script, journal)
