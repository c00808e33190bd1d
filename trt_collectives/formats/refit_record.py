"""The refit record: what a compilation decided, so that refit can lower to the same graph with no peer to ask.

It is an attribute of the settings, which Torch-TensorRT stores with each engine and hands to refit.
"""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from trt_collectives.distributed.agreement import Accepted, Agreement, ReplayedAgreement
from trt_collectives.errors import CollectiveError
from trt_collectives.options import Options, to_plain
from trt_collectives.passes.table import PASSES
from trt_collectives.schedule import Schedule

# Raise it when the same options come to give another network, and keep the old rules for older records.
RECORD_FORMAT = 3
_ATTRIBUTE = "trt_collectives_record"
# Format 1 has no number, and keys an exchange by its pass's position and name. These passes now use another subject.
_SUBJECTS_OF_FORMAT_1 = {"merge_reductions": "sums", "bucket": "buckets", "place": "placements"}


@dataclass(frozen=True)
class Record:
    options: Options
    emitter: str
    # None where no peer was asked.
    accepted: Accepted | None
    format: int = RECORD_FORMAT

    def store_in(self, settings: Any) -> None:
        exchanges = {
            subject: [[ranks, sorted(keys)] for ranks, keys in proposals.items()]
            for subject, proposals in (self.accepted or {}).items()
        }
        agreed = None if self.accepted is None else exchanges
        # A folder of this machine means nothing where the engine is refitted.
        options = to_plain(self.options) | {"dump_dir": None}
        plain = {"format": RECORD_FORMAT, "options": options, "emitter": self.emitter, "agreed": agreed}
        setattr(settings, _ATTRIBUTE, json.dumps(plain))

    @staticmethod
    def is_stored_in(settings: Any) -> bool:
        return hasattr(settings, _ATTRIBUTE)

    @staticmethod
    def format_in(settings: Any) -> int:
        """That of the engine which is being built or refitted."""
        return int(json.loads(getattr(settings, _ATTRIBUTE)).get("format", 1))

    @staticmethod
    def stored_in(settings: Any) -> Record:
        if not Record.is_stored_in(settings):
            raise ValueError("the new weights' program has collectives, but the engine was compiled without any")
        plain = json.loads(getattr(settings, _ATTRIBUTE))
        if (version := plain.get("format", 1)) > RECORD_FORMAT:
            raise CollectiveError(
                f"the engine's refit record has format {version}, but this trt_collectives reads up to "
                f"{RECORD_FORMAT}; upgrade it"
            )
        accepted = plain["agreed"] and {
            _subject_of(key, version): {tuple(ranks): set(map(tuple, keys)) for ranks, keys in proposals}
            for key, proposals in plain["agreed"].items()
        }
        newer = [each.name for each in PASSES if each.since_record_format > version]
        options = Options(**plain["options"] | {"skip_passes": [*plain["options"]["skip_passes"], *newer]})
        return Record(options, plain["emitter"], accepted, version)

    def agreement(self, as_issued: Schedule) -> Agreement:
        if self.accepted is None:
            return Agreement()
        counts = {"round trips": _merged_round_trips(self.accepted, as_issued)} if self.format == 1 else {}
        return ReplayedAgreement(self.accepted, counts)


def _subject_of(key: str, version: int) -> str:
    if version > 1:
        return key
    name = key.partition("-")[2]
    return _SUBJECTS_OF_FORMAT_1.get(name, name)


def _merged_round_trips(accepted: Accepted, as_issued: Schedule) -> Counter[tuple[int, ...]]:
    """Format 1 kept only each pass's last exchange, and so lost which scatter and gather pairs were merged.

    Their number is that of the calls which the rest of the record does not account for.
    """
    pairs = Counter(collective.ranks for collective in as_issued.collectives)
    for subject in ("sums", "buckets"):
        for ranks, keys in accepted.get(subject, {}).items():
            pairs[ranks] -= sum(len(turns) - 1 for turns in keys)
    for ranks, keys in accepted.get("placements", {}).items():
        pairs[ranks] -= max((turn + 1 for [turn] in keys), default=0)
    return pairs
