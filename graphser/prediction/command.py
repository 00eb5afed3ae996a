"""`graphser predict`: picks the model and its encoders from a file, reads the input, and writes the result.

The entries of a checkpoint are picked from its graph, before anything is loaded. Only those are then loaded,
so the rest of the file needs no trust.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphser import api
from graphser._terminal import warn
from graphser.errors import GraphserError
from graphser.graph import Graph, NodePointer, parts
from graphser.prediction import result_files
from graphser.prediction.batches import predict

_INPUT_SUFFIXES = (".npy", ".csv", ".tsv")
_OUTPUT_SUFFIXES = (".npy", ".csv")
_ROLES_WITH_OPTIONS = ("encoder", "labels", "model")  # each has an option of its name that picks its entry
_USUAL_LABEL_KEYS = ("labels", "label_encoder", "classes", "class_names", "id2label")
# How the stored names of scalers end, and of the function that rebuilds a tokenizer.
_ENCODER_ENDINGS = (".StandardScaler", ".MinMaxScaler", ".RobustScaler", ".from_json")


class _Pipeline(NamedTuple):
    """What the command takes from the file. The name of a field is the *role* of its entry."""

    model: Any
    labels: Any = None
    encoder: Any = None  # prepares the input
    columns: Any = ()  # the names of the input's columns, in the model's order


def run(args: argparse.Namespace) -> str:
    """Predict, and return what is to be printed: the result as CSV, unless it went to a file."""
    _check_paths(args.input, args.target)
    pipeline = _load_pipeline(args)
    output = args.output or ("raw" if pipeline.labels is None else "labels")
    rows = _read_input(args, pipeline)
    result = _run_pipeline(pipeline, rows, output, args.batch_size)
    return result_files.write_result(result, args.target, output, len(rows), pipeline.labels)


def _check_paths(source: Path, target: Path | None) -> None:
    """Refuse paths that cannot work, before any time is spent on the model."""
    _require_suffix(source, _INPUT_SUFFIXES)
    if target is None:
        return
    _require_suffix(target, _OUTPUT_SUFFIXES)
    if not target.parent.is_dir():
        raise GraphserError(f"The folder {target.parent} does not exist. Create it first.")
    if target.exists() and target.samefile(source):
        raise GraphserError(f"The output would overwrite the input {source}. Choose another name.")


def _require_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise GraphserError(f"{path} must be a .npy or a .csv file. Its ending tells the format.")


# Picking a checkpoint's entries.


def _load_pipeline(args: argparse.Namespace) -> _Pipeline:
    graph = api.inspect(args.file)
    key_by_role = _choose_entries(graph, args)
    if not key_by_role:  # the file is the model itself
        return _Pipeline(api.load(graph, trust=args.trust, device=args.device))
    loaded = api.load(graph, only=list(key_by_role.values()), trust=args.trust, device=args.device)
    return _Pipeline(**{role: loaded[key] for role, key in key_by_role.items()})


def _choose_entries(graph: Graph, args: argparse.Namespace) -> dict[str, Any]:
    """Return the key of the entry for each role that has one: as an option names it, or else by default."""
    entries = parts.entries(graph)
    key_by_text = {str(key): key for key in entries}  # a key may be a number, as in a saved list
    chosen = {}
    for role in _ROLES_WITH_OPTIONS:
        if (text := getattr(args, role)) is not None:
            chosen[role] = key_by_text.get(text, text)
    if not entries:
        if chosen:
            raise GraphserError(f"{args.file} is not a checkpoint with entries. Leave out --{min(chosen)}.")
        return {}

    modules = [key for key, term in entries.items() if _is_module(graph, term)]
    others = {key: term for key, term in entries.items() if key not in modules}
    if "model" not in chosen:
        chosen["model"] = "model" if "model" in modules else _only_candidate(modules, "model")
    if "labels" not in chosen and args.output != "raw":
        usual = [key for key in _USUAL_LABEL_KEYS if key in others]
        if candidates := usual[:1] or _entries_that_name(graph, others, (".LabelEncoder",)):
            chosen["labels"] = _only_candidate(candidates, "labels")
    if "columns" in others:
        chosen["columns"] = "columns"
    if "encoder" not in chosen:  # never by default, since the input may have been through it already
        for key in _entries_that_name(graph, others, _ENCODER_ENDINGS):
            warn(f"{key!r} is not applied to the input. To apply it: --encoder {key}")
    return chosen


def _is_module(graph: Graph, term: Any) -> bool:
    """Tell whether a term is a node, and not that of an optimizer."""
    return isinstance(term, NodePointer) and "param_groups" not in graph.nodes[term.target_id].attributes


def _entries_that_name(graph: Graph, entries: dict[Any, Any], endings: tuple[str, ...]) -> list[Any]:
    """List the keys of the entries that use a class or function whose name has one of these endings."""
    keys = []
    for key, term in entries.items():
        if any(name.endswith(endings) for name in parts.reachable(graph, term).names):
            keys.append(key)
    return keys


def _only_candidate(keys: list[Any], role: str) -> Any:
    if len(keys) == 1:
        return keys[0]
    problem = f"could be any of {', '.join(map(repr, keys))}" if keys else "is not among the file's entries"
    raise GraphserError(f"The {role} {problem}. Name an entry with --{role} KEY.")


# Reading and predicting.


def _read_input(args: argparse.Namespace, pipeline: _Pipeline) -> np.ndarray:
    if args.input.suffix.lower() == ".npy":
        if args.columns:
            raise GraphserError("--columns picks columns by name, and a .npy file has no names.")
        return _read_npy(args.input)

    try:
        from graphser.prediction.csv_reader import read_csv
    except ImportError as error:
        raise GraphserError("Reading .csv needs pandas: pip install 'graphser[csv]'") from error
    trained_on = getattr(pipeline.encoder, "feature_names_in_", pipeline.columns)  # as scikit-learn notes
    return read_csv(
        args.input,
        columns=[name.strip() for name in args.columns.split(",")] if args.columns else [],
        default_columns=[str(name) for name in trained_on],
        has_header=args.header,
        decimal_mark=args.decimal,
        as_text=args.text,
    )


def _read_npy(path: Path) -> np.ndarray:
    """Map an array into memory, so that only one batch is read at a time. This never unpickles."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise GraphserError(
            f"{path} cannot be read as .npy ({error}). Write it with numpy.save, from numbers or strings."
        ) from error


def _run_pipeline(pipeline: _Pipeline, rows: np.ndarray, output: str, batch_size: int) -> Any:
    """Encode the rows and predict. An error of the model or encoder becomes a message, not a traceback."""
    try:
        inputs = rows if pipeline.encoder is None else _encode(pipeline.encoder, rows)
        return predict(pipeline.model, inputs, batch_size=batch_size, output=output, labels=pipeline.labels)
    except GraphserError:  # it has its own remedy, and may be one of the types below too
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        cause = "\n".join([str(error), *getattr(error, "__notes__", [])])
        raise GraphserError(
            f"The model failed on input of shape {rows.shape}: {cause}\n"
            "Check that the input has the columns that the model was trained on (see --columns, --encoder)."
        ) from error


def _encode(encoder: Any, rows: np.ndarray) -> Any:
    """Pass the rows through a tokenizer, an object with `transform`, or a function."""
    if not len(rows):
        raise GraphserError("The input has no rows for the encoder. Give it at least one sample.")
    is_text = rows.dtype.kind in "OU"
    values = rows.tolist() if is_text else rows
    if hasattr(encoder, "model_input_names"):  # a tokenizer of transformers
        return encoder(values, padding=True, truncation=True, return_tensors="np")
    if hasattr(encoder, "encode_batch"):  # one of tokenizers
        return [encoding.ids for encoding in encoder.encode_batch(values)]
    transform = getattr(encoder, "transform", encoder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")  # picked by name already
        return transform(values)
