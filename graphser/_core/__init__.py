"""The private core: all that it takes to save and to load.

| start at | for |
|---|---|
| `capture/walker.py` | how a save goes |
| `load.py` | how a load goes |
| `values/__init__.py` | how to add a kind of value |

Code outside the core uses only the names below. docs/internals/ has the whole map.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphser._core.caching import cached_property
    from graphser._core.calls import argument_value, replace_arguments
    from graphser._core.capture.describing import Describer, same_value
    from graphser._core.capture.listening import recording_paused
    from graphser._core.capture.live_state_dict import live_state_dict
    from graphser._core.capture.recording import recorded_call, set_call
    from graphser._core.capture.replacing import ReplacingWalker
    from graphser._core.capture.state_dicts import StateDictWalker, overrides_any
    from graphser._core.capture.walker import Walker
    from graphser._core.capture.watching import record_always, start_watching
    from graphser._core.code.bytecode import closure_of
    from graphser._core.collector import collector_paused
    from graphser._core.expansion import check_expansion_limit
    from graphser._core.load import restore_graph
    from graphser._core.names import MISSING, OPERATOR_CLASSES, TYPE_OF, enclosing_parts, follow_name, name_of
    from graphser._core.paths import join_path
    from graphser._core.reconcile.budget import Budget, OverBudget
    from graphser._core.reconcile.sandbox import Sandbox, meta_shapes
    from graphser._core.reconcile.writes import TensorWrites
    from graphser._core.registry import (
        CONSTANTS,
        CONTAINERS,
        INCIDENTAL,
        Call,
        OverrideEffects,
        Rules,
        clear_caches,
        package_of,
        register_rule,
        rules_for,
        unregister_rule,
        version_of,
    )
    from graphser._core.restore.finish import Restored
    from graphser._core.save import graph_to_save
    from graphser._core.signatures import signature_of
    from graphser._core.state import (
        BLANK,
        NON_PERSISTENT,
        RECORDING,
        TABLES,
        Contents,
        blank_state,
        descendants,
        is_hook_table,
        members,
        modules_in,
        objects_in,
        own_tensors,
        state_with_slots,
        stored_state,
        undoing_member_changes,
    )
    from graphser._core.storage.addresses import (
        InvalidTargetError,
        absolute_location,
        beside,
        require_valid_path,
    )
    from graphser._core.storage.atomic import replacing_file, sync_folder, unfinished_files
    from graphser._core.storage.bases import loans_of
    from graphser._core.storage.foreign import FileKind, kind_of_file
    from graphser._core.storage.header import damaged, is_plain_name
    from graphser._core.storage.locations import (
        Location,
        graph_from_bytes,
        open_file,
        open_graph,
        read_graph,
        with_base,
    )
    from graphser._core.storage.reader import OpenFile, read_safetensors, verify_blocks
    from graphser._core.storage.remote import is_url, local_path, remove_url, without_credentials
    from graphser._core.storage.save_order import save_in_order, wait_for_saves
    from graphser._core.storage.targets import graph_to_bytes, store_graph
    from graphser._core.storage.threads import map_on_threads, usable_cores
    from graphser._core.storage.wire import pack_graph, unpack_graph
    from graphser._core.tensors.memory import dtype_name, dtype_named
    from graphser._core.tensors.placement import Pinned, Placement, placement
    from graphser._core.tensors.store import TensorStore
    from graphser._core.trust.grants import Grants
    from graphser._core.trust.resolver import NEVER, Resolver
    from graphser._core.trust.table import CALLABLE_NAMES, TRUSTED_NAMES, is_stock_class
    from graphser._core.undo import Undo, fork_safe_lock, interruptible
    from graphser._core.values.decoder import Decoder
    from graphser._core.values.functions import uncompiled
    from graphser._core.values.inner_functions import FoundCode, find_code, identify_inner_function
    from graphser._core.values.param_values import read_tensor
    from graphser._core.values.source_hash import Definition, bytecode_hashes, find_definition, source_hashes

_EXPORTS = {
    "caching": ["cached_property"],
    "calls": ["argument_value", "replace_arguments"],
    "capture.describing": ["Describer", "same_value"],
    "capture.listening": ["recording_paused"],
    "capture.live_state_dict": ["live_state_dict"],
    "capture.recording": ["recorded_call", "set_call"],
    "capture.replacing": ["ReplacingWalker"],
    "capture.state_dicts": ["StateDictWalker", "overrides_any"],
    "capture.walker": ["Walker"],
    "capture.watching": ["record_always", "start_watching"],
    "code.bytecode": ["closure_of"],
    "collector": ["collector_paused"],
    "expansion": ["check_expansion_limit"],
    "load": ["restore_graph"],
    "names": ["MISSING", "OPERATOR_CLASSES", "TYPE_OF", "enclosing_parts", "follow_name", "name_of"],
    "paths": ["join_path"],
    "reconcile.budget": ["Budget", "OverBudget"],
    "reconcile.sandbox": ["Sandbox", "meta_shapes"],
    "reconcile.writes": ["TensorWrites"],
    "registry": [
        "CONSTANTS",
        "CONTAINERS",
        "Call",
        "INCIDENTAL",
        "OverrideEffects",
        "Rules",
        "clear_caches",
        "package_of",
        "register_rule",
        "rules_for",
        "unregister_rule",
        "version_of",
    ],
    "restore.finish": ["Restored"],
    "save": ["graph_to_save"],
    "signatures": ["signature_of"],
    "state": [
        "BLANK",
        "NON_PERSISTENT",
        "RECORDING",
        "TABLES",
        "Contents",
        "blank_state",
        "descendants",
        "is_hook_table",
        "members",
        "modules_in",
        "objects_in",
        "own_tensors",
        "state_with_slots",
        "stored_state",
        "undoing_member_changes",
    ],
    "storage.addresses": ["InvalidTargetError", "absolute_location", "beside", "require_valid_path"],
    "storage.atomic": ["replacing_file", "sync_folder", "unfinished_files"],
    "storage.bases": ["loans_of"],
    "storage.foreign": ["FileKind", "kind_of_file"],
    "storage.header": ["damaged", "is_plain_name"],
    "storage.locations": [
        "Location",
        "graph_from_bytes",
        "open_file",
        "open_graph",
        "read_graph",
        "with_base",
    ],
    "storage.reader": ["OpenFile", "read_safetensors", "verify_blocks"],
    "storage.remote": ["is_url", "local_path", "remove_url", "without_credentials"],
    "storage.save_order": ["save_in_order", "wait_for_saves"],
    "storage.targets": ["graph_to_bytes", "store_graph"],
    "storage.threads": ["map_on_threads", "usable_cores"],
    "storage.wire": ["pack_graph", "unpack_graph"],
    "tensors.memory": ["dtype_name", "dtype_named"],
    "tensors.placement": ["Pinned", "Placement", "placement"],
    "tensors.store": ["TensorStore"],
    "trust.grants": ["Grants"],
    "trust.resolver": ["NEVER", "Resolver"],
    "trust.table": ["CALLABLE_NAMES", "TRUSTED_NAMES", "is_stock_class"],
    "undo": ["Undo", "fork_safe_lock", "interruptible"],
    "values.decoder": ["Decoder"],
    "values.functions": ["uncompiled"],
    "values.inner_functions": ["FoundCode", "find_code", "identify_inner_function"],
    "values.param_values": ["read_tensor"],
    "values.source_hash": ["Definition", "bytecode_hashes", "find_definition", "source_hashes"],
}
_HOME_OF = {name: home for home, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    """Import an export on first use, so that reading a header does not wait for torch."""
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"{__name__}.{_HOME_OF[name]}")
    globals()[name] = getattr(home, name)
    return globals()[name]
