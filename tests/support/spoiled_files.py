"""Damages archives, or puts into them what would create a folder if it ran."""

import os
import pickle
import struct
import zipfile


def flip_a_bit(path, member):
    """In the middle of the member whose name ends so."""
    with zipfile.ZipFile(path) as archive:
        [info] = [each for each in archive.infolist() if each.filename.endswith(member)]
    content = bytearray(path.read_bytes())
    # The local header has 30 bytes, and then the name and an extra field.
    start = info.header_offset + 30 + sum(struct.unpack_from("<HH", content, info.header_offset + 26))
    content[start + info.compress_size // 2] ^= 1
    path.write_bytes(content)


def rewrite(path, member, change):
    """The CRCs are right afterwards."""
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    [name] = [each for each in contents if each.endswith(member)]
    contents[name] = change(contents[name])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def pickle_that_creates(folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder),)

    return pickle.dumps(Payload(), protocol=2)


def source_that_creates(folder):
    return f"__import__('os').mkdir({str(folder)!r})"
