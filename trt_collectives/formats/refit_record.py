"""The refit record: what a compilation decided, so that refit can lower to the same graph with no peer to ask.

It is an attribute of the settings, which Torch-TensorRT stores with each engine and hands to refit.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trt_collectives.distributed.agreement import Accepted, Agreement, ReplayedAgreement
from trt_collectives.errors import CollectiveError
from trt_collectives.formats import older_records
from trt_collectives.formats.versions import RECORD_FORMAT, require_readable
from trt_collectives.ops.emitters import EMITTERS, Emitter
from trt_collectives.options import Options, to_plain
from trt_collectives.passes.table import PASSES, Pass
from trt_collectives.schedule import Schedule

_ATTRIBUTE = "trt_collectives_record"


@dataclass(frozen=True)
class Record:
    options: Options
    emitter: Emitter
    # In order. The options still switch some of them off.
    passes: Sequence[Pass]
    # None where no peer was asked.
    accepted: Accepted | None = None
    format: int = RECORD_FORMAT
    # As in ``Target``.
    is_never_verified: bool = False

    def store_in(self, settings: Any) -> None:
        agreements = {
            subject: [[ranks, sorted(keys)] for ranks, keys in proposals.items()]
            for subject, proposals in (self.accepted or {}).items()
        }
        agreed = None if self.accepted is None else agreements
        # A folder of this machine means nothing where the engine is refitted.
        options = to_plain(self.options) | {"dump_dir": None}
        plain = {"format": RECORD_FORMAT, "options": options, "emitter": self.emitter.name, "agreed": agreed}
        plain |= {"passes": [each.name for each in self.passes], "is_never_verified": self.is_never_verified}
        setattr(settings, _ATTRIBUTE, json.dumps(plain))

    @staticmethod
    def is_stored_in(settings: Any) -> bool:
        return hasattr(settings, _ATTRIBUTE)

    @staticmethod
    def stored_in(settings: Any) -> Record:
        if not Record.is_stored_in(settings):
            raise ValueError("the new weights' program has collectives, but the engine was compiled without any")
        plain = json.loads(getattr(settings, _ATTRIBUTE))
        require_readable("the engine's refit record", version := plain.get("format", 1), RECORD_FORMAT)
        if unknown := [name for name in plain.get("passes", ()) if name not in PASSES]:
            raise CollectiveError(f"the engine went through the pass {unknown[0]} of a later trt_collectives; upgrade")
        passes = [PASSES[name] for name in plain["passes"]] if "passes" in plain else older_records.passes_of(version)
        accepted = plain["agreed"] and {
            older_records.subject_of(key, version): {tuple(ranks): set(map(tuple, keys)) for ranks, keys in proposals}
            for key, proposals in plain["agreed"].items()
        }
        options, emitter = Options(**plain["options"]), EMITTERS[plain["emitter"]]
        return Record(options, emitter, passes, accepted, version, plain.get("is_never_verified", False))

    def agreement(self, as_issued: Schedule) -> Agreement:
        if self.accepted is None:
            return Agreement()
        if self.format == 1:
            return older_records.AgreementOfFormat1(self.accepted, as_issued)
        return ReplayedAgreement(self.accepted)
