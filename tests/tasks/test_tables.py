"""Task csv, on files as people and spreadsheets save them."""

import tomllib
import unicodedata

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedsketch
from fedsketch import FedsketchError
from fedsketch.commands.evaluate import evaluate
from fedsketch.settings import parse
from fedsketch.tasks import load_task

SCHEMA = """format = 1
label = "Ill"
[columns]
"Größe" = { range = [0, 4] }
Pay = { mean = 1000, deviation = 100 }
Town = { categories = ["Zürich", "Bern"] }
Ill = { categories = [0, 1] }
"""
CLEAN = "Größe,Pay,Town,Ill\n1.75,1200.5,Zürich,1\n3,900,Bern,0\n,1000,,1\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = torch.tensor([[-0.25, 2.005, 1, 0], [1, -1, 0, 1], [0, 0, 0, 0]]), torch.tensor([1, 0, 1])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(folder, content, schema=SCHEMA, **settings):
    data, schema = write(folder / "data" / "a.csv", content), write(folder / "schema.toml", schema)
    return fedsketch.load_task("csv", data_dir=data.parent, schema=schema, **settings)


SAME = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "excel": "\ufeffsep=;\r\n" + GERMAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "nfd": unicodedata.normalize("NFD", CLEAN),
    "capitals": CLEAN.upper(),
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "title": 'Who is ill, by town\nIll,,,\n"Printed\n\n' + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("1000", "1'000"),
    "german thousands": GERMAN.replace("1200,5", "1.200,5").replace("1000", "1\u202f000"),
    "quoted decimal commas": CLEAN.replace("1.75", '"1,75"'),
    "missing": CLEAN.replace("\n,1000,,", "\nNA,1e3,#N/A,"),
    "float labels": CLEAN.replace(",1\n", ",1.0\n"),
    "other columns": ',Ill,Town,Note,Pay,Größe\n0,1,Zürich,"a, b",1200.5,1.75\n1,0,Bern,,900,3\n2,1,,,1000,\n',
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SAME)
def test_a_file_reads_like_the_clean_one(tmp_path, name):
    for clutter in (".DS_Store", "~$a.csv", ".~lock.a.csv#", "Thumbs.db"):
        write(tmp_path / "data" / clutter, b"\xff")
    task = load(tmp_path, SAME[name])
    assert (task.clients, task.train_size, task.client_name(0)) == (1, 3, "a")
    torch.testing.assert_close(task.client_data(0), EXPECTED)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("cp1252"), "Windows-1252"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (CLEAN.replace("Pay", "Wage"), "no header with the columns 'Pay'; line 1 has"),
        (CLEAN.replace("\n", ",pay\n"), "2 columns named 'Pay'"),
        (CLEAN.replace("1.75", "1,75"), "line 2: the header has 4 cells and this row has 5"),
        (CLEAN.replace("1000", '"1,000"'), "line 4: '1,000' may hold a decimal mark or a thousands"),
        (GERMAN.replace("1000", "1.000"), "line 4: '1.000' may hold"),
        (CLEAN.replace(",", ";").replace("1000", "1,000"), "line 4: '1,000' may hold .* line 2"),
        (CLEAN.replace("900", "$900"), r"line 3: '\$900' in column 'Pay'"),
        (CLEAN.replace("900", "1e999"), "too large"),
        (CLEAN.replace("Bern,0", "Bern,"), "line 3: the label 'Ill' is missing"),
        (CLEAN.replace("Bern,0", "Bern,2"), "line 3: '2' in column 'Ill'"),
        (CLEAN.replace("Zürich", '"Zürich').replace("Bern", 'Bern"'), "line 2: a quotation mark"),
        (CLEAN + "Total,3100,,1\n", "row of totals"),
        ("id," + CLEAN.replace("\n", "\n,") + "\nAverage,2,1000,,1\n", "'Average' looks like a row of totals"),
        (GERMAN.replace(";", "\t").replace("1,75", "1").replace("1200,5", "1.200"), "'1.200' may hold"),
        (CLEAN + CLEAN, "header is repeated"),
        (CLEAN.split("\n")[0], "holds no examples"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_is_refused_with_the_cause(tmp_path, content, words):
    with pytest.raises(FedsketchError, match=words):
        load(tmp_path, content)


def test_a_declared_decimal_mark_settles_a_doubt(tmp_path):
    task = load(tmp_path, GERMAN.replace("1000", "1.000"), 'decimal = ","\n' + SCHEMA)
    torch.testing.assert_close(task.client_data(0), EXPECTED)


def test_an_empty_column_gets_a_warning_and_public_percentages_are_no_categories(tmp_path):
    with pytest.warns(UserWarning, match="'Town' has no value in any row"):
        load(tmp_path, CLEAN.replace("Zürich", "").replace("Bern", ""))
    public = write(tmp_path / "public.csv", "share,ill\n1%,0\n2%,1\n")
    with pytest.raises(FedsketchError, match="'1%' in column 'share' is not a plain number"):
        fedsketch.load_task("csv", test_data=public, label="ill", clients=1, examples=1)


def test_an_unknown_category_counts_as_missing_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="line 4: 'Basel'"):
        torch.testing.assert_close(load(tmp_path, CLEAN.replace("1000,", "1000,Basel")).client_data(0), EXPECTED)


@pytest.mark.filterwarnings("ignore:.*count as missing", "ignore:.*far off")
@given(
    cells=st.lists(st.sampled_from(["1.5", "1,5", "1.234,5", "1,234.5", "7", "", '"', "2,500"]), min_size=2, max_size=2)
)
def test_one_row_never_changes_how_the_others_are_read(tmp_path, cells):
    header, rest = "Größe;Pay;Town;Ill\n", "1,250;2,000;Bern;0\n"
    alone = load(tmp_path, header + rest)
    before = alone.client_data(0)[0]
    try:
        task = load(tmp_path, f"{header}{';'.join(cells)};Basel;1\n{rest}")
    except FedsketchError:
        return
    assert torch.equal(task.client_data(0)[0][1:], before) and task.files == alone.files


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format = 1", "format = 2", "format 2"),
        ("[0, 4]", "[4, 0]", "Größe: a range goes"),
        ("mean = 1000, ", "", "Pay: give a range"),
        ("[0, 4]", "[0, 4], missing = 1e9", "Größe: missing is far off"),
        ("[0, 1]", "[0, 1], missing = 0", "Ill: missing goes only with numbers"),
        ("[0, 1]", "[0, 1], others = true", "neither missing nor others"),
        ('"Bern"', '"ZÜRICH"', "differ in more than"),
        ('label = "Ill"', 'label = "Well"', "describe the label"),
        ("[columns]", "[columns", "cannot read the schema"),
    ],
)
def test_a_bad_schema_is_refused(tmp_path, old, new, words):
    with pytest.raises(FedsketchError, match=words):
        load(tmp_path, CLEAN, SCHEMA.replace(old, new))


def test_a_schema_is_never_derived_from_private_rows(tmp_path):
    data = write(tmp_path / "data" / "a.csv", CLEAN)
    for public, words in [
        ({}, "needs --schema or --test-data"),
        ({"test_data": data}, "lie apart"),
        ({"schema": data.parent}, "lie apart"),
    ]:
        with pytest.raises(FedsketchError, match=words):
            fedsketch.load_task("csv", data_dir=data.parent, label="ill", model="linear", **public)


def test_a_client_column_groups_rows_under_stable_names(tmp_path):
    rows = zip(["Site", "Süd", "Nord", "SU\u0308D "], CLEAN.splitlines(), strict=True)
    task = load(tmp_path, "".join(f"{site},{row}\n" for site, row in rows), client_column="site")
    assert [task.client_name(client) for client in range(task.clients)] == ["nord", "süd"]
    torch.testing.assert_close(task.client_data(1)[0], EXPECTED[0][[0, 2]])


def table(path, seed, size=200):
    random = np.random.default_rng(seed)
    rows = zip(random.normal(50, 10, size).round(2), random.choice(["f", "m"], size), strict=True)
    lines = [f"{age},{sex},{'yes' if age > 50 else 'no'},{30 * age + 100 * (sex == 'm'):.1f}\n" for age, sex in rows]
    return write(path, "age,sex,ill,cost\n" + "".join(lines))


@pytest.fixture
def sites(tmp_path):
    for seed, name in enumerate("abc"):
        table(tmp_path / "sites" / f"{name}.csv", seed)
    return {"task": "csv", "data_dir": tmp_path / "sites", "test_data": table(tmp_path / "test.csv", 9), "label": "ill"}


def test_a_server_needs_no_clients_files_and_a_node_nothing_but_its_own(sites, tmp_path):
    whole, declared = load_task(parse(sites)), {**sites, "clients": 3, "examples": 600}
    server = load_task(parse({**declared, "data_dir": None}))
    assert (server.files, server.clients, server.train_size) == (whole.files, 3, 600)
    sites["test_data"].unlink()
    table(tmp_path / "two" / "a.csv", 0), table(tmp_path / "two" / "c.csv", 2)
    for path, node, held in [("sites", (1, 2), [1]), ("sites/b.csv", (1, 2), [1]), ("two", (0, 2), [0, 2])]:
        task = load_task(parse({**declared, "data_dir": tmp_path / path}), server.files, node)
        assert task.test_data is None
        for client in held:
            assert task.client_name(client) == "abc"[client]
            torch.testing.assert_close(task.client_data(client), whole.client_data(client))
    with pytest.raises(FedsketchError, match="holds 2 clients, but must hold this node's 1, or all 3"):
        load_task(parse({**declared, "data_dir": tmp_path / "two"}), server.files, (1, 2))


def test_a_stray_file_or_a_second_file_of_one_name_is_refused(sites):
    for name, words in [("d.pdf", "d.pdf is not a .csv"), ("A.tsv", "both have the name 'a'")]:
        path = write(sites["data_dir"] / name, "")
        with pytest.raises(FedsketchError, match=words):
            load_task(parse(sites))
        path.unlink()


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize(
    ("label", "metric", "bounds"), [("ill", "accuracy", (0.93, 1)), ("cost", "absolute_error", (1, 60))]
)
def test_a_table_is_learnt_and_its_run_is_scored_without_the_clients(sites, tmp_path, model, label, metric, bounds):
    settings = parse({**sites, "label": label, "model": model})
    task = load_task(settings)
    network = task.build_model()
    clipper = fedsketch.Clipper(network, task.loss, 1.0)
    for step in range(60):
        for name, gradient in clipper(task.client_data(step % 3)).grads().items():
            network.get_parameter(name).data -= 0.002 * (1 - step / 60) * gradient
    write(tmp_path / "run" / "settings.toml", settings.as_toml())
    write(tmp_path / "run" / "model.safetensors", safetensors.torch.save(network.state_dict()))
    with pytest.raises(FedsketchError, match=r"has no schema\.toml"):
        evaluate(tmp_path / "run", {})
    write(tmp_path / "run" / "schema.toml", task.files["schema.toml"])
    sites["data_dir"].rename(tmp_path / "gone")
    own, other = evaluate(tmp_path / "run", {}), evaluate(tmp_path / "run", {"test-data": tmp_path / "gone"})
    assert own[metric] == pytest.approx(task.score(network, task.test_data)[metric].float().mean().item())
    assert own != other and bounds[0] < own[metric] <= bounds[1] and bounds[0] < other[metric] <= bounds[1]
    with pytest.raises(FedsketchError, match="into the task's model"):
        evaluate(tmp_path / "run", {"model": "mlp" if model == "linear" else "linear"})


def coded(path, size=900):
    lines = [
        f"{row},{row % 7},{'V1' if row % 2 else row % 500},{row % 5},{'no' if row % 3 else 'yes'}\n"
        for row in range(size)
    ]
    return write(path, "visit,ward_id,diag_1,days,ill\n" + "".join(lines))


@pytest.fixture
def codes(tmp_path):
    files = {"data_dir": coded(tmp_path / "sites" / "a.csv").parent, "test_data": coded(tmp_path / "test.csv")}
    return files | {"model": "linear", "label": "ill", "ignore": "visit", "categorical": "diag_*,*_id"}


def columns_of(task):
    return tomllib.loads(task.files["schema.toml"].decode())["columns"]


@pytest.mark.filterwarnings("error")
def test_flags_shape_a_derived_schema_and_rare_codes_count_as_missing(codes):
    task = fedsketch.load_task("csv", classes="yes,no", **codes)
    columns, (inputs, labels) = columns_of(task), task.client_data(0)
    assert list(columns) == ["ward_id", "diag_1", "days", "ill"]
    assert columns["ward_id"]["categories"] == list("0123456") and labels[:3].tolist() == [0, 1, 1]
    assert len(columns["diag_1"]["categories"]) == 100 and "V1" in columns["diag_1"]["categories"]
    assert set(inputs[:, 7:107].sum(1).tolist()) == {0, 1}
    assert list(columns_of(fedsketch.load_task("csv", columns="days", **codes))) == ["days", "ill"]


def test_with_such_flags_a_count_is_a_number_unless_its_classes_are_named(codes):
    with pytest.warns(UserWarning, match="predicted as a number"):
        assert "mean" in columns_of(fedsketch.load_task("csv", **codes | {"label": "days"}))["days"]
    assert (
        fedsketch.load_task("csv", **codes | {"label": "days", "classes": "0,1,2,3,4"}).build_model().out_features == 5
    )


def test_such_flags_make_the_additive_model_the_default_where_it_can_run(codes):
    flags = codes | {"model": None, "classes": "no,yes"}
    assert fedsketch.load_task("csv", **flags).model == "additive"
    assert fedsketch.load_task("csv", unit="client", **flags).model == "linear"


def test_a_flag_that_matches_nothing_or_repeats_a_written_schema_is_refused(codes, tmp_path):
    with pytest.raises(FedsketchError, match="matches no column"):
        fedsketch.load_task("csv", **codes | {"ignore": "nothing"})
    with pytest.raises(FedsketchError, match="not among the classes"):
        fedsketch.load_task("csv", classes="no,maybe", **codes)
    with pytest.raises(FedsketchError, match="ignore does not go with a written schema"):
        load(tmp_path, CLEAN, ignore="Pay")


def test_many_missing_numbers_get_a_warning_until_the_schema_says_what_they_stand_for(tmp_path, recwarn):
    content = CLEAN + ",1000,Bern,1\n" * 9
    assert load(tmp_path, content, SCHEMA.replace("[0, 4]", "[0, 4], missing = 1")).client_data(0)[0][-1, 0] == -1
    assert not recwarn.list
    with pytest.warns(UserWarning, match="10 missing cells in column 'Größe' count as the middle of its range, 2"):
        assert load(tmp_path, content).client_data(0)[0][-1, 0] == 0
