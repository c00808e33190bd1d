"""What the fakes append to a real plan, so that any process can run it: the network, as JSON and raw bytes.

Fixtures hold this layout and the description inside it for ever. Only add to either, and keep reading what is older.

    the real plan | each run of bytes, aligned | JSON | the plan's length, the JSON's offset, the mark

In the JSON, ``{"$bytes": [offset, length]}`` stands for a run. ``tests/support/description.py`` says what else it has.
"""

import functools
import json
import struct

VERSION = 1
_MARK = b"network executor"
_FOOTER = struct.Struct(f"<QQ{len(_MARK)}s")
_ALIGNMENT = 64


def pack(real_plan, description):
    """Equal runs are stored once."""
    parts, offsets, end = [real_plan], {}, len(real_plan)

    def place(content):
        nonlocal end
        if content not in offsets:
            parts.extend([padding := bytes(-end % _ALIGNMENT), content])
            offsets[content] = end + len(padding)
            end = offsets[content] + len(content)
        return {"$bytes": [offsets[content], len(content)]}

    text = json.dumps(description | {"version": VERSION}, default=place, separators=(",", ":")).encode()
    return b"".join([*parts, text, _FOOTER.pack(len(real_plan), end, _MARK)])


def unpack(plan):
    """The arguments of ``pack``, or None for a plan with no trailer. Runs are views, and equal ones are one object."""
    if not plan.endswith(_MARK):
        return None
    whole = memoryview(plan)
    length, start, _ = _FOOTER.unpack(whole[-_FOOTER.size :])
    view = functools.cache(lambda offset, size: whole[offset : offset + size])
    text = plan[start : -_FOOTER.size]
    description = json.loads(text, object_hook=lambda entry: view(*entry["$bytes"]) if "$bytes" in entry else entry)
    assert description["version"] <= VERSION
    return whole[:length], description
