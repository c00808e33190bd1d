"""The version of each kind of stored data, and where a new field of it goes.

What a release stored must open in every later one. So before you change a released format, make fixtures of it with
that release (``tests/fixtures``). Then raise its number here, and give the new field a default. Where a default will
not do, add a reader to this folder.

Pickled modules, options and reports have no number. A new field needs a default on its class, which for an option also
serves older refit records. A class that moves needs an entry in ``pickled_names.py``.
"""

from trt_collectives.errors import CollectiveError

# The collective plugin's fields are those of ``Collective`` in ops/kinds.py. Each is also in the op's schema, in the
# C++ struct, in csrc/plugins/fields.cpp and in ``launch`` in csrc/python/module.cpp. Equal to kFieldFormat.
FIELD_FORMAT = 2
# The attention plugin's: ``DecodeAttention`` in ops/attention.py, and fields.cpp. Equal to kAttentionFieldFormat.
ATTENTION_FIELD_FORMAT = 1
# The ops' schemas in ops/, the manifest in schedule.py, and the description of state in graph/state.py.
PROGRAM_FORMAT = 2
# refit_record.py. A record names the passes that ran, so a new pass needs no new number. A pass or a converter that
# comes to give other constants does, since refit finds them by name.
RECORD_FORMAT = 4
# A saved causal LM: llm/files.py.
CAUSAL_LM_FORMAT = 3
# A saved pipeline: diffusion/files.py.
DIFFUSION_FORMAT = 1


def require_readable(what: object, version: int, newest: int, error: type[Exception] = CollectiveError) -> None:
    if version > newest:
        raise error(f"{what} has format {version}, but this trt_collectives reads up to {newest}; upgrade it")
