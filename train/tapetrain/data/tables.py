"""Give each column of a table its role, and convert the table into the arrays that the rest of a job reads.

The inputs of one type become one array, so 500 columns are at most five inputs.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from tapetrain.base import spelling
from tapetrain.base.console import counted, some
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Label
from tapetrain.base.inputs import ColumnFacts, bundle_name
from tapetrain.base.names import LABEL_NAMES, WEIGHT_NAMES, natural_order, serving_name, unused_name
from tapetrain.base.peers import Peers
from tapetrain.base.schema import NO_CLASS, NO_VALUE, TableColumn, TableLayout
from tapetrain.data.holdout.holding_out import may_hold_out
from tapetrain.data.keys import Keys, MissingKey, NoLabels
from tapetrain.data.needs import DataNeeds
from tapetrain.data.repeating_ids import find_repeating_ids
from tapetrain.data.shards_of_tables import laid_out, with_all_columns, with_one_header
from tapetrain.data.splits import SplitFiles
from tapetrain.formats.pictures.folder import PictureFolder
from tapetrain.formats.sources import Source
from tapetrain.formats.tables import dates
from tapetrain.formats.tables.column_types import Typed, find_types
from tapetrain.formats.tables.converting import Bundle, Conversion, held_names
from tapetrain.formats.tables.csv_file import CsvTable
from tapetrain.formats.tables.table import Table, match_names
from tapetrain.formats.tables.time_column import as_date, counts_time, first_cells, out_of_order, with_zone
from tapetrain.settings import NO_KEY, Settings

NAN_REFUSAL = "Fill it in, or set allow_nan=true if your model takes NaN for a missing value."
_WEIGHT_NAMES = set(WEIGHT_NAMES) - {"weights"}  # That could well be an input.


@dataclass(frozen=True)
class _Roles:
    """The names of the columns that the settings give a role."""

    labels: list[str]
    weights: str | None
    group: str | None
    time: str | None
    inputs: list[str] | None  # None leaves them to the job.
    ignored: list[str]
    future: list[str]
    ids: str | None = None  # The groups that group_key=auto found.


def convert_splits(
    sources: dict[str, list[Source]],
    optional: Collection[str],
    settings: Settings,
    needs: DataNeeds,
    warnings: list[str],
    peers: Peers,
) -> dict[str, SplitFiles]:
    """An `optional` split is passed over if it lacks columns."""
    train, partial = _aligned(sources["train"], settings, needs)
    first, known = train[0], needs.input_columns
    roles = _roles(first, settings, known, needs.layout)
    roles = _with_repeating_ids(roles, train, partial, "validation" in sources, settings, needs, warnings, peers)
    types = _types(train, roles, settings, needs, peers)
    if roles.group and types[roles.group].column.pixels:  # Equal pictures stay together anyway.
        roles = replace(roles, group=None)
    roles = replace(roles, time=roles.time or _time_by_type(first, roles, types, settings))
    if lacked := [name for name in (*roles.labels, roles.weights, roles.group, roles.time) if name in partial]:
        for source in sources["train"]:
            held_names(source, [name for name in lacked if name])
    inputs = known or _inputs(roles, types, settings, needs.sorts_columns)
    inputs, types = _with_the_future(inputs, types, roles, settings, needs)
    bundles = [*input_bundles(inputs, types, needs.takes_nan), *_role_bundles(roles, types, settings, needs)]
    conversion = _converted(train, bundles, settings, warnings, peers)
    constant = _constant(conversion, bundles) - {*roles.labels, *roles.future} if roles.inputs is None else set()
    facts = _facts(first, roles, types, bundles, conversion, constant)
    bundles = [conversion.settled(kept) for bundle in bundles if (kept := _without(bundle, constant)).columns]
    if not (input_keys := tuple(bundle.key for bundle in bundles if bundle.is_input)):
        left_out = "; ".join(f"{fact.name!r} is {fact.role}" for fact in facts[:10])
        raise InputError(f"{first.path} has no column left to be an input: {left_out}. Name some in input_keys.")
    future = tuple(bundle.key for bundle in bundles if bundle.is_input and bundle.columns[0].is_known_ahead)
    keys = Keys(input_keys, tuple(roles.labels), roles.weights, roles.group or roles.ids, roles.time, future)
    layout = _layout(first, bundles, roles)
    if layout.pictures and settings.window:
        raise InputError(f"window cannot cut the pictures {some(layout.pictures)}. Put that column in ignore_keys.")
    if filled := [name for name in layout.inputs if name in partial]:
        warnings.append(f"Only some of the training files have the column {some(filled)}. It is missing in the others.")
    found = {"train": SplitFiles(conversion.sources(bundles), keys, facts, layout)}
    for split in (split for split in sources if split != "train"):
        files = [source.with_table(_as_stored) if needs.reads_tables_literally else source for source in sources[split]]
        if part := _other_split(files, layout, bundles, keys, split in optional, settings, warnings, peers):
            found[split] = part
    return found


def _aligned(train: list[Source], settings: Settings, needs: DataNeeds) -> tuple[list[Source], list[str]]:
    """Give the training files with the same columns, and the names of those that only some files have."""
    train = with_one_header(train, [*(settings.label_keys or ()), *(settings.input_keys or ())], needs.layout)
    if needs.reads_tables_literally:
        return [source.with_table(_as_stored) for source in train], []
    if settings.input_keys is None and not needs.inputs:
        return with_all_columns(train, settings.ignore_keys or ())
    wanted = [*(settings.input_keys or [column.name for column in needs.input_columns]), *(settings.future_keys or ())]
    held = {name for source in train for name in source.arrays}
    return with_all_columns(train, held - set(match_names(wanted, held).values()))


def _as_stored(table: Table) -> Table:
    return table.without_metadata()


def _layout(first: Source, bundles: list[Bundle], roles: _Roles) -> TableLayout:
    inputs = tuple(column.name for bundle in bundles if bundle.is_input for column in bundle.columns)
    labels = tuple(bundle.columns[0] for bundle in bundles if bundle.key in roles.labels)
    is_numbered = all(name.isdecimal() for name in first.arrays)
    has_header = first.table.has_header if first.table else not is_numbered
    pictures = tuple(bundle.key for bundle in bundles if bundle.columns[0].pixels)
    return TableLayout(tuple(first.arrays), inputs, labels, first.separator, has_header, pictures)


def _other_split(
    files: list[Source],
    layout: TableLayout,
    bundles: list[Bundle],
    keys: Keys,
    optional: bool,
    settings: Settings,
    warnings: list[str],
    peers: Peers,
) -> SplitFiles | None:
    """A split other than the training data may lack the columns that only training needs."""
    try:
        files = [laid_out(source, layout) for source in files]
        for role in ("weights",) if settings.window else ("weights", "group", "time"):
            if (name := getattr(keys, role)) and not match_names([name], files[0].arrays):
                keys = replace(keys, **{role: None})  # type: ignore[arg-type]
        bundles = [bundle for bundle in bundles if bundle.key in keys.all]
        held_names(files[0], [column.name for bundle in bundles for column in bundle.columns])
    except InputError as error:
        if not optional:
            raise
        warnings.append(f"{files[0].path} is not used. {error}")
        return None
    return SplitFiles(_converted(files, bundles, settings, warnings, peers).sources(bundles), keys)


def _converted(
    files: list[Source], bundles: list[Bundle], settings: Settings, warnings: list[str], peers: Peers
) -> Conversion:
    conversion = Conversion(files, bundles, peers)
    if conversion.left_out:
        warnings.append(unlabelled(conversion, files, [bundle.key for bundle in bundles if bundle.needed]))
    return conversion


def unlabelled(conversion: Conversion, files: Sequence[Source], labels: list[str]) -> str:
    """Say how many rows have no label. If all have none, that is an error."""
    where = str(files[0].path) + (f" and {counted(len(files) - 1, 'more file')}" if files[1:] else "")
    if not conversion.rows:
        raise InputError(f"No row of {where} has a value for {some(labels)}. Fill in the labels, or name others.")
    return (
        f"Left out {counted(conversion.left_out, 'row')} of {conversion.rows + conversion.left_out:,} in {where}, "
        f"where {some(labels)} is empty or a word for missing, such as NA."
    )


def _roles(source: Source, settings: Settings, known: Sequence[TableColumn], layout: TableLayout | None) -> _Roles:
    def named(setting: str, given: Iterable[str | None]) -> list[str]:
        names = [name for name in given if name and name != NO_KEY]
        spellings = match_names(names, source.arrays)
        if missing := [name for name in names if name not in spellings]:
            raise MissingKey(
                f"{setting} names {some(missing)}, but {source.path} has no such column. {_listing(source)}"
            )
        return list(dict.fromkeys(spellings.values()))

    inputs = None if settings.input_keys is None else named("input_keys", settings.input_keys)
    ignored = named("ignore_keys", settings.ignore_keys or ())
    named("column_types", settings.column_types or ())
    if known:
        inputs = list(held_names(source, [column.name for column in known]).values())
    free = [name for name in source.arrays if name not in {*(inputs or ()), *ignored}]
    if settings.label_keys is None:
        trained = match_names([column.name for column in layout.labels] if layout else (), source.arrays)
        labels = list(trained.values()) or [_usual_label(source, free)]
    else:
        labels = named("label_keys", settings.label_keys)
    if len({serving_name(name) for name in labels}) < len(labels):
        raise InputError(f"Two of the columns {some(labels)} would be served under one name. Rename or drop one.")
    weights, group, time = (
        next(iter(named(setting, [getattr(settings, setting)])), None)
        for setting in ("weight_key", "group_key", "time_key")
    )
    if settings.weight_key is None:
        weights = next((name for name in free if name.lower() in _WEIGHT_NAMES and name not in labels), None)
    if both := [name for name in inputs or () if name in ignored]:
        raise InputError(f"{some(both)} is in both input_keys and ignore_keys. Take it out of one.")
    future = named("future_keys", settings.future_keys or ())
    if both := [name for name in future if name in ignored]:
        raise InputError(f"{some(both)} is in both future_keys and ignore_keys. Take it out of one.")
    return _Roles(labels, weights, group, time, inputs, ignored, future)


def _with_repeating_ids(
    roles: _Roles,
    train: list[Source],
    partial: list[str],
    has_validation: bool,
    settings: Settings,
    needs: DataNeeds,
    warnings: list[str],
    peers: Peers,
) -> _Roles:
    """group_key=auto. The ids are no input if their groups are held out, since the model is then meant for new ones."""
    if settings.group_key is not None or settings.window or needs.reads_tables_literally:
        return roles
    stated = match_names(settings.column_types or (), train[0].arrays).values()
    taken = {*roles.labels, roles.weights, roles.time, *(roles.inputs or ()), *stated, *partial}
    names = [name for name in train[0].arrays if name not in taken]
    own = find_repeating_ids(train, names, roles.labels) if train[0].table else None
    if not (ids := next(filter(None, peers.gather(own)), None)):
        return roles
    if has_validation or not may_hold_out(settings, needs):
        return replace(roles, ids=ids)
    warnings.append(
        f"{ids!r} holds repeating ids, so whole groups of it are held out, and it is no input. "
        "If the same ids come back in use, set group_key=[]."
    )
    return replace(roles, group=ids, ids=ids)


def _usual_label(source: Source, names: list[str]) -> str:
    found = [name for name in names if name.lower() in LABEL_NAMES]
    if {"x", "y", "z"} <= {name.lower() for name in names}:  # These are coordinates or sizes.
        found = [name for name in found if name.lower() != "y"]
    if len(found) > 1:
        raise MissingKey(f"In {source.path}, {some(found)} could each be the labels. Set label_keys.")
    if not found:
        raise NoLabels(f"No column of {source.path} has a usual name for labels, so set label_keys. {_listing(source)}")
    return found[0]


def _listing(source: Source) -> str:
    if isinstance(source.table, PictureFolder):
        return "A folder of pictures has the keys 'image' and, with a subfolder for each class, 'label'."
    if source.table and not source.table.has_header:
        last = len(source.arrays) - 1
        return f"It has no header, so its columns are named 0 to {last}: label_keys=0 takes the first for the label."
    if isinstance(source.table, CsvTable):
        return f"Its columns are {some(source.arrays, 100)}. If that is no header, give the label's place, from 0."
    return f"Its columns are {some(source.arrays, 100)}."


def _types(train: list[Source], roles: _Roles, settings: Settings, needs: DataNeeds, peers: Peers) -> dict[str, Typed]:
    """The host with the first file decides, so that all hosts agree."""
    first, by_name = train[0], settings.column_types or {}
    with_roles = {*roles.labels, *roles.future, roles.weights, roles.group, roles.time}
    finds_time = bool(settings.window) and settings.time_key is None
    names = [
        name
        for name in first.arrays
        if name in with_roles
        or (name not in roles.ignored and (roles.inputs is None or finds_time or name in roles.inputs))
    ]
    if not names:
        raise InputError(f"ignore_keys names every column of {first.path}. Leave some for the inputs.")
    given = {spelling: by_name[name] for name, spelling in match_names(by_name, first.arrays).items()}
    trained = {column.name: column for column in (*(needs.layout.labels if needs.layout else ()), *needs.input_columns)}
    known = {spelling: Typed(column=trained[name]) for name, spelling in match_names(trained, names).items()}
    new = [name for name in names if name not in known]
    own = find_types(train, new, given, needs.reads_tables_literally) if first.table and new else {}
    if own and settings.window and settings.time_key != NO_KEY and not needs.reads_tables_literally:
        own |= (times := _as_times(train, own, roles, given))
        if not (times or roles.time):
            _refuse_disorder(train, [name for name in own if name not in (*roles.labels, roles.group)], roles.group)
    told = max(peers.gather({name: typed.model_dump() for name, typed in own.items()}), key=len)
    types = {name: known.get(name) or Typed(**told[name]) for name in names}
    pixels = settings.picture_shape(needs.picture_side)
    for name, typed in types.items():
        if typed.column.type == "image" and not typed.column.pixels:
            typed.column = replace(typed.column, pixels=pixels)
        elif typed.column.pixels and settings.image_size and tuple(typed.column.pixels) != pixels:
            raise InputError(
                f"The model takes {name!r} at {typed.column.pixels}, and keeps that. Leave image_size out."
            )
    return types


def _as_times(train: list[Source], types: dict[str, Typed], roles: _Roles, given: Collection[str]) -> dict[str, Typed]:
    """The columns that may be the time of a series, with their zones, and as dates where their values are."""
    taken = {*roles.labels, *roles.ignored, roles.weights, roles.group}
    names = [name for name in types if (name == roles.time if roles.time else name not in taken)]
    dated = [name for name in names if types[name].column.type == "date"]
    found = {name: types[name].model_copy(update={"column": with_zone(train, types[name].column)}) for name in dated}
    others = [name for name in names if types[name].column.type in ("number", "category")]
    if not others or any(types[name].column.date_format != dates.TIME_OF_DAY for name in dated):
        return found
    cells = first_cells(train, [*others, *filter(None, [roles.group])])
    for name in others:
        column = types[name].column
        if roles.time or counts_time(column, cells[name], cells.get(roles.group or "")):
            return {name: Typed(column=column if name in given else as_date(column, cells[name]), counts_time=True)}
    return found


def _refuse_disorder(train: list[Source], names: list[str], group: str | None) -> None:
    """With no time to sort by, the rows' own order counts."""
    cells = first_cells(train, [*names, *filter(None, [group])]) if names else {}
    groups = cells.pop(group or "", None)
    if name := out_of_order(cells, groups):
        raise InputError(
            f"By its column {name!r}, {train[0].path} has the newest rows first, or is out of order. Put the oldest "
            "first, or add a column of dates such as 2024-03-01. If it holds several series, set group_key. If the "
            "order is right, set time_key=[]."
        )


def _time_by_type(source: Source, roles: _Roles, types: dict[str, Typed], settings: Settings) -> str | None:
    if not settings.window or settings.time_key is not None:
        return None
    found = [name for name, typed in types.items() if typed.column.type == "date" and name not in roles.ignored]
    found = [name for name in found if types[name].column.date_format != dates.TIME_OF_DAY and name not in roles.labels]
    found = [name for name in found if types[name].column.date_format != dates.COMPACT] or found
    if len(found) > 1:
        raise InputError(f"In {source.path}, {some(found)} could each be the time. Set time_key, or to [] for none.")
    return next(iter(found or [name for name, typed in types.items() if typed.counts_time]), None)


def _inputs(roles: _Roles, types: dict[str, Typed], settings: Settings, is_sorted: bool) -> list[TableColumn]:
    names = roles.inputs
    if names is None:
        # A forecast reads its label's past. Labels of classes are seldom known when a window is to be classified.
        forecast = [
            name
            for name in roles.labels
            if settings.window and (types[name].is_quantity if settings.horizon is None else settings.horizon)
        ]
        taken = {*roles.labels, roles.weights, roles.group, roles.time, *roles.ignored}
        names = [name for name, typed in types.items() if name in forecast or not (name in taken or typed.useless)]
        if is_sorted:
            names.sort(key=lambda name: natural_order(name.casefold()))
    elif (
        not settings.window
        and (both := [name for name in names if name in roles.labels])
        and set(names) != set(roles.labels)
    ):
        raise InputError(f"{some(both)} is both an input and a label, so the model could copy it. Change input_keys.")
    return [types[name].column for name in names]


def _with_the_future(
    inputs: list[TableColumn], types: dict[str, Typed], roles: _Roles, settings: Settings, needs: DataNeeds
) -> tuple[list[TableColumn], dict[str, Typed]]:
    """Mark the columns that are known in advance. The time, if it is one of them, becomes an input of its own."""
    if needs.input_columns:  # An earlier job has marked them.
        if new := [name for name in roles.future if not types[name].column.is_known_ahead]:
            raise InputError(f"The model was trained without {some(new)} in future_keys. Leave it out, or start anew.")
        return [column for column in inputs if column.name != roles.time or not column.is_known_ahead], types
    future, columns = list(roles.future), {column.name: column for column in inputs}
    forecasts = bool(future or columns.keys() & set(roles.labels)) if settings.horizon is None else settings.horizon
    if needs.reads_the_calendar and settings.window and forecasts and not needs.reads_tables_literally:
        future += [roles.time] if roles.time and types[roles.time].column.type == "date" else []
    for name in future:
        column = replace(types[name].column, is_known_ahead=True)
        if column.type == "text":  # Such as the names of holidays.
            column = replace(column, type="category")
        columns[name], types = column, types | {name: types[name].model_copy(update={"column": column})}
    return [column for name, column in columns.items() if name != roles.time or name not in future], types


def input_bundles(columns: Sequence[TableColumn], taken: Collection[str], allow_nan: bool) -> list[Bundle]:
    """Bundle the inputs by type. `taken` are the names of the table's columns."""
    by_key: dict[str, list[TableColumn]] = {}
    served = {serving_name(name) for name in taken}
    pictures = [picture_bundle(column.name, column, is_read_often=True) for column in columns if column.pixels]
    for column in columns:
        if not column.pixels:
            by_key.setdefault(unused_name(bundle_name(column), served), []).append(column)
    return pictures + [
        Bundle(key, tuple(some), is_input=True, refusal="" if allow_nan or some[0].dtype == "string" else NAN_REFUSAL)
        for key, some in by_key.items()
    ]


def picture_bundle(key: str, column: TableColumn, is_read_often: bool = False) -> Bundle:
    return Bundle(key, (column,), is_input=True, refusal="Each row needs its picture.", is_read_often=is_read_often)


def _role_bundles(roles: _Roles, types: dict[str, Typed], settings: Settings, needs: DataNeeds) -> list[Bundle]:
    bundles = {}
    if name := roles.group or roles.ids:
        refusal = "" if roles.ids else "Each row needs its group."
        bundles[name] = Bundle(name, (TableColumn(name, "category", "string"),), refusal=refusal)
    if name := roles.time:
        if (column := types[name].column).dtype == "string":
            column = TableColumn(name, "date", "float64", is_known_ahead=column.is_known_ahead)
        bundles[name] = Bundle(name, (replace(column, dtype="float64"),), refusal="Each row needs its time.")
    if name := roles.weights:
        column = replace(types[name].column, name=name, type="number", dtype="float64")
        bundles[name] = Bundle(name, (column,), refusal="Each row needs a weight.")
    trained = {column.name: column for column in needs.layout.labels} if needs.layout else {}
    ignored = settings.per_head("ignore_label", list(map(serving_name, roles.labels)))
    fills_gaps = len(roles.labels) > 1 and not (
        settings.window or needs.needs_every_label or needs.reads_tables_literally
    )
    for name in roles.labels:
        column = trained.get(name) or _label_column(types[name], fills_gaps)
        # Leaving a row out of a series would splice the stretches around it. Numbers get NaN there.
        refusal = "A series needs a class in each row." if settings.window and column.dtype == "string" else ""
        filler = filler_for(column, ignored[serving_name(name)]) if fills_gaps else None
        bundles[name] = Bundle(name, (column,), needed=not settings.window, filler=filler, refusal=refusal)
    return list(bundles.values())


def filler_for(label: TableColumn, ignored: Label | None) -> float | str:
    """What stands for this label in a row that has only others. It is the label that the head ignores."""
    if label.dtype == "string":
        return NO_CLASS if ignored is None else str(ignored)
    number = spelling.literal(ignored)
    return number if isinstance(number, int | float) else NO_VALUE


def _label_column(typed: Typed, fills_gaps: bool) -> TableColumn:
    """Labels stay as the user wrote them. Where column_types says that they are categories, even NA is one."""
    column = typed.as_label or typed.column
    name, type, is_stated = column.name, column.type, typed.is_stated
    if typed.doubtful_word and not is_stated:
        raise InputError(
            f"The label {name!r} has {typed.doubtful_word!r} beside a few whole numbers. If that is a class, set "
            f"column_types to {name}=category. If it is a missing value, set it to {name}=number."
        )
    if type == "image":
        raise InputError(f"The label {name!r} names pictures. For masks, save the pictures and the masks as arrays.")
    if type == "date":
        raise InputError(f"The label {name!r} holds dates. Predict a number, such as the days from another date.")
    if typed.twins and not is_stated:
        raise InputError(
            f"The label {name!r} has both {typed.twins[0]!r} and {typed.twins[1]!r}. Spell them alike, or, if they "
            f"are two classes, set column_types to {name}=category."
        )
    if typed.is_typed_bool and not (fills_gaps and typed.missing):
        return TableColumn(name, "number", "bool")
    if type == "number" and not typed.is_bool:
        return replace(column, dtype="float64")
    return TableColumn(name, "text" if is_stated else "category", "string")


def _constant(conversion: Conversion, bundles: list[Bundle]) -> set[str]:
    return {
        column.name
        for bundle in bundles
        for place, column in enumerate(bundle.columns)
        if bundle.is_input and len({value for seen in conversion.seen(bundle.key, place) for value in seen.values}) == 1
    }


def _without(bundle: Bundle, names: set[str]) -> Bundle:
    kept = tuple(column for column in bundle.columns if column.name not in names)
    return replace(bundle, columns=kept) if bundle.is_input else bundle


def _facts(
    source: Source,
    roles: _Roles,
    types: dict[str, Typed],
    bundles: list[Bundle],
    conversion: Conversion,
    constant: set[str],
) -> tuple[ColumnFacts, ...]:
    """Describe every column. The share of missing values in a column that is left out is that of the first rows."""
    shares = {name: typed.missing for name, typed in types.items()}
    shown = {name: "bool" if typed.is_bool else typed.column.type for name, typed in types.items()}
    found: dict[str | None, list[str]] = {name: ["label"] for name in roles.labels}
    for role, name in {"weight": roles.weights, "group": roles.group, "time": roles.time}.items():
        found.setdefault(name, []).append(role)
    for bundle in bundles:
        for place, column in enumerate(bundle.columns):
            missing = conversion.left_out * bundle.needed + sum(
                seen.missing for seen in conversion.seen(bundle.key, place)
            )
            shares[column.name] = missing / max(conversion.rows + conversion.left_out * bundle.needed, 1)
            if bundle.is_input and column.name not in constant:
                found.setdefault(column.name, []).append("input known ahead" if column.is_known_ahead else "input")

    def role_of(name: str) -> str:
        if name in found:
            return " and ".join(found[name])
        if name in roles.ignored or roles.inputs is not None:
            return "left out: " + ("in ignore_keys" if name in roles.ignored else "not among the inputs")
        return "left out: " + ("one constant value" if name in constant else types[name].useless)

    return tuple(ColumnFacts(name, shown.get(name), shares.get(name), role_of(name)) for name in source.arrays)
