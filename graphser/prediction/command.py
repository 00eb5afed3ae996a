"""`graphser predict`: find the model and its encoders in a file, read the input, write the result."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from graphser import api
from graphser._core import replacing_file
from graphser._terminal import printable
from graphser.errors import GraphserError
from graphser.graph import Graph, NodePointer, parts
from graphser.prediction import files
from graphser.prediction.batches import predict
from graphser.prediction.tables import read_table

_LABEL_KEYS = ("labels", "label_encoder", "classes", "class_names", "id2label")


def run(args: argparse.Namespace) -> str:
    """Predict, and return what is to be printed: the result as CSV, unless it went to a file."""
    _check_paths(args)
    graph = api.inspect(args.file)
    keys = _choose_entries(graph, args)
    loaded = api.load(graph, only=list(keys.values()) or None, trust=args.trust, device=args.device)
    found = {role: loaded[key] for role, key in keys.items()} or {"model": loaded}
    labels = found.get("labels")
    output = args.output or ("raw" if labels is None else "labels")
    rows = _read(args, getattr(found.get("encoder"), "feature_names_in_", found.get("columns", ())))
    try:
        inputs = _encode(found["encoder"], rows) if "encoder" in found else rows
        result = predict(found["model"], inputs, batch_size=args.batch_size, output=output, labels=labels)
    except GraphserError:  # it has its own remedy, and may be one of the types below too
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        cause = "\n".join([str(error), *getattr(error, "__notes__", [])])
        raise GraphserError(
            f"The model failed on input of shape {rows.shape}: {cause}\n"
            "Check that the input has the columns that the model was trained on (see --columns, --encoder)."
        ) from error
    return _write(result, args.target, output, len(rows), labels)


def _check_paths(args: argparse.Namespace) -> None:
    for path in filter(None, (args.input, args.target)):
        if path.suffix.lower() not in (".npy", ".csv", ".tsv" if path is args.input else ".csv"):
            raise GraphserError(f"{path} must be a .npy or a .csv file. Its ending tells the format.")
    if args.target and not args.target.parent.is_dir():
        raise GraphserError(f"The folder {args.target.parent} does not exist. Create it first.")
    if args.target and args.target.exists() and args.target.samefile(args.input):
        raise GraphserError(f"The output would overwrite the input {args.input}. Choose another name.")


def _choose_entries(graph: Graph, args: argparse.Namespace) -> dict[str, Any]:
    """Return the key of each role's entry. Nothing else is loaded, so nothing else needs trust."""
    entries = parts.entries(graph)
    by_text = {str(key): key for key in entries}
    given = {role: getattr(args, role) for role in ("model", "labels", "encoder")}
    keys = {role: by_text.get(text, text) for role, text in given.items() if text is not None}
    if not entries:
        if keys:
            raise GraphserError(f"{args.file} is not a checkpoint with entries. Leave out --{min(keys)}.")
        return {}
    modules = [
        key
        for key, term in entries.items()
        if isinstance(term, NodePointer) and "param_groups" not in graph.nodes[term.target_id].attributes
    ]
    others = {key: parts.reachable(graph, term).names for key, term in entries.items() if key not in modules}

    def holding(*endings: str) -> list[Any]:
        return [key for key, names in others.items() if any(name.endswith(endings) for name in names)]

    if "model" not in keys:
        keys["model"] = _only(["model"] if "model" in modules else modules, "model")
    labels = [key for key in _LABEL_KEYS if key in others][:1] or holding(".LabelEncoder")
    if labels and "labels" not in keys and args.output != "raw":
        keys["labels"] = _only(labels, "labels")
    if "columns" in others:
        keys["columns"] = "columns"
    if "encoder" not in keys:
        for key in holding(".StandardScaler", ".MinMaxScaler", ".RobustScaler", ".from_json"):
            warnings.warn(f"{key!r} is not applied to the input. To apply it: --encoder {key}", stacklevel=1)
    return keys


def _only(keys: list[Any], role: str) -> Any:
    if len(keys) != 1:
        seen = f"could be any of {', '.join(map(repr, keys))}" if keys else "is not among the file's entries"
        raise GraphserError(f"The {role} {seen}. Name an entry with --{role} KEY.")
    return keys[0]


def _read(args: argparse.Namespace, expected: Any) -> np.ndarray:
    if args.input.suffix.lower() == ".npy":
        if args.columns:
            raise GraphserError("--columns picks columns by name, and a .npy file has no names.")
        return files.read_npy(args.input)
    return read_table(
        args.input,
        columns=[name.strip() for name in args.columns.split(",")] if args.columns else [],
        expected=[str(name) for name in expected],
        header=args.header,
        decimal=args.decimal,
        text=args.text,
    )


def _encode(encoder: Any, rows: np.ndarray) -> Any:
    if not len(rows):
        raise GraphserError("The input has no rows for the encoder. Give it at least one sample.")
    values = rows.tolist() if rows.dtype.kind in "OU" else rows
    if hasattr(encoder, "model_input_names"):  # a tokenizer of transformers
        return encoder(values, padding=True, truncation=True, return_tensors="np")
    if hasattr(encoder, "encode_batch"):  # one of tokenizers
        return [encoding.ids for encoding in encoder.encode_batch(values)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")  # picked by name already
        return getattr(encoder, "transform", encoder)(values)


def _write(result: Any, target: Path | None, output: str, count: int, labels: Any) -> str:
    name = {"raw": "output", "probabilities": "probability", "labels": "label"}[output]
    if target and target.suffix.lower() == ".npy":
        content = files.as_npy(result, name)
    else:
        classes = getattr(labels, "classes_", labels)
        named = output == "probabilities" and isinstance(classes, list | tuple | np.ndarray)
        rows = files.as_rows(result, name, count, classes if named else None)
        if target is None:
            return files.as_csv([list(map(printable, row)) for row in rows])
        content = files.as_csv(rows).encode(errors="backslashreplace")
    with replacing_file(str(target), durable=True) as file:
        file.write(content)
    return ""
