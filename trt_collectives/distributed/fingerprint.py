"""A short name for plain data, the same in every process."""

import hashlib
import json


def fingerprint(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=12).hexdigest()
