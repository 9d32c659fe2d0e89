"""What one trial does, decided by its seed alone."""

import random
from dataclasses import dataclass

KILLS = ("kill trainer", "kill uploader", "kill rank", "kill all")
SIGNALS = ("SIGTERM", "SIGINT")
PASSING = (
    "500",
    "503",
    "reset",
    "stall",
    "lost reply",
    "error in 200",
    "corrupt part",
    "expired credentials",
    "outage",
)
LASTING = ("access denied", "store full", "endless 500")
STOPS = ("stop uploader", "stop all")
REAL_JOBS = tuple(f"SIGTERM to {whom} of {job}" for job in ("DDP", "ZeRO-3") for whom in ("one rank", "all ranks"))
AT_HEAD, AT_CHECK = ("expired credentials at a HEAD", "500 at a HEAD"), ("503 at the check", "reset at the check")
HELPERS = ("helper dies", "helper lags", "helper has other bytes")
FAULTS = (*KILLS, *SIGNALS, *PASSING, *LASTING, "two jobs", *STOPS, *REAL_JOBS, *AT_HEAD, *AT_CHECK, *KILLS)
FAULTS += HELPERS
STEPS = 3
FAULT_STEP = 2  # so that there is a committed checkpoint to damage

_FILE_STAGES = ("create", "part", "complete", "retention")
_SHARDED_STAGES = (*_FILE_STAGES, "receipt", "manifest", "pointer")


@dataclass(frozen=True)
class Plan:
    seed: int
    fault: str
    ranks: int  # 1 is a Lightning Trainer; more are the savers of a sharded checkpoint
    stage: str
    victim: int
    served: bool  # whether the request that a kill interrupts still reaches the store
    delay: float  # of a kill during capture
    times: int
    outage: float

    @classmethod
    def of(cls, seed):
        rng, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
        ranks = (
            2
            if fault in REAL_JOBS
            else 1
            if fault in SIGNALS
            else rng.choice((1, 2, 2, 3) if fault == "kill rank" else (1, 1, 2, 3))
        )
        stages = _FILE_STAGES if ranks == 1 else _SHARDED_STAGES
        if fault in KILLS:
            stages = ("capture", *stages)
        elif fault in LASTING:  # a refused removal is no failed save
            stages = tuple(stage for stage in stages if stage != "retention")
        stage = {"error in 200": "complete", "corrupt part": "part"}.get(fault, rng.choice(stages))
        if fault in HELPERS:
            ranks, stage = 3, "part"
        if fault in AT_HEAD + AT_CHECK:
            fault, stage = fault.partition(" at ")[0], "head" if fault in AT_HEAD else "check"
        outage = 120.0 if seed // len(FAULTS) % 10 == 9 else rng.uniform(1, 4)
        return cls(
            seed,
            fault,
            ranks,
            stage,
            rng.randrange(ranks),
            rng.random() < 0.5,
            rng.uniform(0, 0.03),
            rng.randint(1, 3),
            outage,
        )

    @property
    def name(self):
        if self.fault == "outage" and self.outage >= 120:
            return "outage of two minutes"
        return FAULTS[self.seed % len(FAULTS)]

    @property
    def ends_the_job(self):
        return self.fault in (*KILLS, *SIGNALS, *LASTING, *REAL_JOBS) and self.fault != "kill uploader"

    @property
    def settings(self):
        settings = {"part_size": "5MiB", "reuse": self.seed % 2 == 0}
        if self.fault == "endless 500":
            settings["retry_timeout"] = 2
        if self.fault in KILLS and self.ends_the_job:
            settings |= {"commit_timeout": 10, "grace": 3}
        return settings

    def is_stage(self, request):
        if self.stage == "head":
            return request.operation == "Head"
        if self.stage == "check":
            return request.key.endswith(".partial")
        if self.stage == "retention":
            return request.operation == "Delete" and ".async_ckpt" not in request.key
        if self.stage in ("create", "part", "complete"):
            return request.operation == {"create": "Create", "part": "UploadPart", "complete": "Complete"}[self.stage]
        name = {"receipt": "receipt-", "manifest": "manifest.json", "pointer": "/latest"}.get(self.stage)
        return request.operation == "Put" and name is not None and name in request.key
