"""Find, by name, the columns of a table that a model is to read and the labels that it can be scored on."""

from collections.abc import Sequence
from dataclasses import replace

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.names import unused_name
from tapetrain.base.peers import ALONE
from tapetrain.base.schema import TableColumn
from tapetrain.data.examples import Examples
from tapetrain.data.keys import Keys
from tapetrain.data.opening import open_examples
from tapetrain.data.shards_of_tables import laid_out
from tapetrain.data.splits import SplitFiles
from tapetrain.data.tables import filler_for, picture_bundle, unlabelled
from tapetrain.formats.columns import Column, open_columns
from tapetrain.formats.sources import Source
from tapetrain.formats.tables.converting import Bundle, Conversion, held_names
from tapetrain.formats.tables.table import match_names
from tapetrain.serving.manifest import Manifest, keys_by_name
from tapetrain.settings import Settings

_NO_MISSING = "This model takes no missing value, so fill it in."


def open_table(
    sources: list[Source],
    manifest: Manifest,
    settings: Settings,
    id_key: str | None,
    group_key: str | None,
    needs_labels: bool,
    keeps_gaps: bool = False,
) -> tuple[Examples, Column | None]:
    """Give the rows under the model's names, and their ids. Only with `needs_labels` are rows with none left out.

    With `keeps_gaps`, labels are given even where some are missing, since they tell where a series' future begins.
    """
    if settings.input_keys:
        raise InputError("A table's columns are matched by name, so --input-keys cannot apply. Leave it out.")
    if layout := manifest.layout if needs_labels else manifest.layout_to_answer:
        takes_gaps = all(it.missing or it.dtype == "string" for it in manifest.inputs.values())
        keeps_empty_rows = takes_gaps and not (needs_labels or manifest.windows)
        sources = [laid_out(source, layout, keeps_empty_rows) for source in sources]
    first = sources[0]
    inputs = _input_bundles(first, manifest)
    labels = _label_bundles(first, manifest, settings.label_keys, needs_labels)
    series_keys = _series_bundles(first, manifest)
    if group_key and (name := match_names([group_key], first.arrays).get(group_key)):
        column = TableColumn(name, "category", "string")
        series_keys["group"] = next((it for it in labels.values() if it.key == name), Bundle(name, (column,)))
    ids = []
    if id_key is not None:
        name = held_names(first, [id_key])[id_key]
        taken = {bundle.key for bundle in (*inputs, *labels.values(), *series_keys.values())}
        ids = [Bundle(unused_name(name, taken), (TableColumn(name, "id", "string"),))]
    try:
        conversion = Conversion(sources, [*inputs, *labels.values(), *series_keys.values(), *ids], ALONE)
    except InputError as error:
        if not labels or settings.label_keys or needs_labels:
            raise
        found = open_table(sources, manifest, settings.model_copy(update={"label_keys": ()}), id_key, None, False)
        console.warn(f"The labels are not used. {error}")
        return found
    if conversion.left_out:
        console.warn(unlabelled(conversion, sources, [bundle.key for bundle in labels.values()]))
    for name, bundle in list(labels.items()):
        missing = sum(seen.missing for seen in conversion.seen(bundle.key, 0))
        if missing and not keeps_gaps and (bundle.filler is None or missing == conversion.rows):
            if needs_labels and manifest.windows and bundle.columns[0].dtype != "string":
                continue  # The windows that touch them are left out.
            if needs_labels and bundle.filler is None:
                raise InputError(
                    f"{first.path} has no {bundle.key!r} in {console.counted(missing, 'row')}. Fill them in."
                )
            if missing < conversion.rows:
                console.warn(
                    f"The head {name!r} is not scored: {missing:,} rows have no label. evaluate leaves them out."
                )
            del labels[name]
    keys = Keys(tuple(bundle.key for bundle in inputs), tuple(bundle.key for bundle in labels.values()))
    keys = replace(keys, **{role: bundle.key for role, bundle in series_keys.items()})  # type: ignore[arg-type]
    converted = conversion.sources([*inputs, *labels.values(), *series_keys.values(), *ids])
    opened = open_examples(SplitFiles(converted, keys))
    examples = replace(
        opened,
        inputs=dict(zip(manifest.read_inputs, opened.inputs.values(), strict=True)),
        labels=dict(zip(labels, opened.labels.values(), strict=True)),
    )
    if not ids:
        return examples, None
    (id_column,) = open_columns((source, {ids[0].key: source.arrays[ids[0].key]}) for source in converted)[0].values()
    id_column.key = ids[0].columns[0].name
    return examples, id_column


def _input_bundles(source: Source, manifest: Manifest) -> list[Bundle]:
    bundles = []
    for name, described in manifest.read_inputs.items():
        if described.picture:
            bundles.append(picture_bundle(unused_name(name, source.arrays), described.picture))
            continue
        names = manifest.column_names.get(name)
        named = [TableColumn(column, "number", "float32") for column in names] if isinstance(names, list) else []
        if not (columns := described.columns or tuple(named)):
            raise InputError(
                f"{source.path} is a table, but the model was trained on the array {manifest.keys[name]!r}, whose "
                "columns had no names. Give it an archive, or train on a table."
            )
        # A series may have empty cells in rows that no window reads, such as those of its future.
        refusal = "" if described.missing or described.dtype == "string" or manifest.windows else _NO_MISSING
        bundles.append(Bundle(unused_name(name, source.arrays), columns, is_input=True, refusal=refusal))
    held_names(source, [column.name for bundle in bundles for column in bundle.columns])
    return bundles


def _label_bundles(
    source: Source, manifest: Manifest, given: Sequence[str] | None, needs_labels: bool
) -> dict[str, Bundle]:
    assert manifest.layout
    columns = {column.name: column for column in manifest.layout.labels}
    trained = {name: str(manifest.column_names.get(name, manifest.keys[name])) for name in manifest.heads}
    wanted = keys_by_name(manifest.heads, trained, given, "--label-keys")
    held = held_names(source, given) if given else match_names(wanted.values(), source.arrays)
    if needs_labels and not held:
        raise InputError(
            f"{source.path} has no labels to score against: no column {console.some(trained.values())}. "
            f"It has {console.some(source.arrays, 30)}. Name the labels with --label-keys, or use predict."
        )
    if needs_labels and (missing := [key for key in wanted.values() if key not in held]):
        console.warn(f"{source.path} has no column {console.some(missing)}, so only the other heads are scored.")
    needed, bundles = needs_labels and not manifest.windows, {}
    for name, key in wanted.items():
        if key in held:
            column, ignored = replace(columns[trained[name]], name=held[key]), manifest.heads[name].ignored
            filler = filler_for(column, ignored) if needed and len(held) > 1 else None
            bundles[name] = Bundle(held[key], (column,), needed=needed, filler=filler)
    return bundles


def _series_bundles(source: Source, manifest: Manifest) -> dict[str, Bundle]:
    """The columns of the series and of the time, which windows follow, if the table has them."""
    held = match_names((column.name for column in manifest.ties.values()), source.arrays)
    return {
        role: Bundle(held[column.name], (column,), refusal=f"Each row needs its {role}.")
        for role, column in manifest.ties.items()
        if column.name in held
    }
