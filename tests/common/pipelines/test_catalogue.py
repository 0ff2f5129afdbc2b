import csv
import datetime
import io

import numpy as np
import pyarrow
import pytest
import yaml
from pyarrow import parquet

from volery.common.pipelines.catalogue import parse_catalogue
from volery.common.pipelines.files import read_pipelines
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.schema import Catalogue

from support.pipelines import data_file, write

PLAIN = Catalogue(file="", item="title")
RICH = Catalogue(file="", item="title", semantic_id="sid", fields={"stars": "number"})
TITLES = ["Dune", 'Say "Hi", Émile; 好', "007"]


def parse(name, text, spec=PLAIN, encoding="utf-8"):
    return parse_catalogue(spec, name, text.encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'Dune\nSay "Hi", Émile; 好\n007'),
        ("a.TXT", '\n  Dune\xa0\n\nSay "Hi", Émile; 好\t\nDune\n \n\ufeff007\n\n'),
        ("a.csv", 'title\nDune\n"Say ""Hi"", Émile; 好"\n007\n'),
        ("a.csv", 'title\nDune\nSay "Hi", Émile; 好\n007\n'),
        ("a.csv", 'id, Title \n1, Dune\n,\n2, "Say ""Hi"", Émile; 好"\n3,007,\n4,Dune\n'),
        ("a.csv", 'sep=;\nid;title;\n1;Dune;\n;;\n2;"Say ""Hi"", Émile; 好";\n3;007;\n'),
        ("a.csv", 'My books,,\n\ntitle,note\nDune,"two\nlines"\n"Say ""Hi"", Émile; 好"\n007,\n'),
        ("a.tsv", 'id\ttitle\n1\tDune\n2\tSay "Hi", Émile; 好\n3\t007\n'),
        ("a.jsonl", '{"title": " Dune"}\n\n"Say \\"Hi\\", Émile; 好"\n{"title": "007", "x": 1}\n'),
    ],
)
def test_every_way_of_saving_gives_the_same_catalogue(name, text, newline, encoding):
    rows = parse(name, text.replace("\n", newline), encoding=encoding)
    assert rows.items == TITLES
    assert rows.version() == parse("a.txt", "\n".join(TITLES)).version()
    assert rows.version() != parse("a.txt", "\n".join(TITLES[:2])).version()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'title,sid,stars\na,1 2,4.5\nb,"[1, 2]",3\na,<x><y>,4.5\na,"1,2",9\n'),
        ("a.csv", "title;sid;stars\na;1 2;4,5\nb;1,2;3\na;<x><y>;4,5\n"),
        (
            "a.jsonl",
            '{"title": "a", "sid": [1.0, "2"], "stars": 4.5}\n'
            '{"title": "b", "sid": "1 2", "stars": 3}\n'
            '{"title": "a", "sid": "<x><y>", "stars": "4.5"}',
        ),
    ],
)
def test_an_id_may_have_several_items_and_an_item_several_ids(name, text):
    rows = parse(name, text, RICH)
    assert (rows.items, rows.semantic_ids) == (["a", "b", "a"], [[1, 2], [1, 2], "<x><y>"])
    assert rows.fields == {"stars": [4.5, 3, 4.5]}


@pytest.mark.parametrize(
    ("name", "text", "spec", "message"),
    [
        ("a.txt", " \n\n", PLAIN, "a.txt has no items"),
        ("a.xlsx", "PK", PLAIN, "a catalogue is a .txt"),
        ("a.txt", "a", RICH, "text has no column sid"),
        ("a.csv", "Dune\nEmma\n", PLAIN, "no header names the column"),
        ("a.csv", "id,title\n1,Dune\n2,Eats, Shoots\n", PLAIN, "line 3: 3 cells under 2"),
        ("a.csv", 'id,title\n1,"Dune\n2,Emma\n3,Kim\n', PLAIN, "line 2: a quote is left open"),
        ("a.csv", "id,title\n1,Dune\n2,\n", PLAIN, "line 3: title is empty"),
        ("a.csv", "title,title\na,b\n", PLAIN, "two columns are called title"),
        ("a.csv", "title,sid,stars\n\na,1,nan\n", RICH, "line 3: stars must be a number"),
        ("a.csv", "title;sid;stars\na;1;1,234\n", RICH, "line 2: stars is 1,234, which may be"),
        ("a.csv", "title,sid,stars\na,,1\n", RICH, "line 2: sid is empty"),
        ("a.jsonl", '"a"\n{"title": ', PLAIN, "line 2: not JSON"),
        ("a.jsonl", '"a"\n{"name": "b"}', PLAIN, "line 2: has no key title"),
        ("a.jsonl", '{"title": ["a"]}', PLAIN, "line 1: title must be text"),
        ("a.jsonl", '"\\ud800"', PLAIN, "line 1: "),
    ],
)
def test_a_fault_is_reported_with_its_line(name, text, spec, message):
    with pytest.raises(SetupError, match=message):
        parse(name, text, spec)


@pytest.mark.parametrize(
    "cell", ["1200.5", "1200,5", "1,200.5", "1.200,5", "1\xa0200,5", "1.2005e3"]
)
def test_a_number_may_be_written_in_any_way_that_has_one_meaning(cell):
    assert parse("a.csv", f"title;sid;stars\na;1;{cell}", RICH).fields == {"stars": [1200.5]}


def test_a_point_before_three_digits_is_not_guessed_at_beside_decimal_commas():
    def stars(*cells):
        lines = (f"{i};1;{cell}" for i, cell in enumerate(cells))
        return parse("a.csv", "\n".join(["title;sid;stars", *lines]), RICH).fields["stars"]

    assert stars("1.280", "35.5", "1,200.5") == [1.28, 35.5, 1200.5]
    for cells in [("1.280", "35,5"), ("35,5", "1.280")]:
        with pytest.raises(SetupError, match="line 3: stars has decimal commas"):
            stars(*cells)


def test_another_encoding_is_refused_and_not_misread():
    with pytest.raises(SetupError, match="line 2: not UTF-8"):
        parse("a.txt", "Dune\nÉmile", encoding="cp1252")
    with pytest.raises(SetupError, match="not a text file"):
        parse("a.txt", "Dune", encoding="utf-16-le")


def declared(tmp_path, fields):
    nodes = {"found": {"kind": "lookup", "catalogue": "c", "items": "query"}}
    catalogues = {"c": {"file": "c.csv", "item": "title", "fields": fields}}
    file = write(tmp_path, nodes, {"out": "found.items"}, {"query": "text"}, catalogues=catalogues)
    return read_pipelines([file])[0].catalogues["c"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "title,year,note\na,7,x\nb,,\nc, NA , \nd\n"),
        (
            "a.jsonl",
            '{"title": "a", "year": 7, "note": "x"}\n{"title": "b", "year": null, "note": ""}\n'
            '{"title": "c", "year": NaN}\n"d"',
        ),
    ],
)
def test_a_missing_value_takes_its_fields_default(tmp_path, name, text):
    fields = {"year": {"type": "number", "default": 0}, "note": {"type": "text", "default": "?"}}
    spec = declared(tmp_path, fields)
    assert parse(name, text, spec).fields == {"year": [7, 0, 0, 0], "note": ["x", "?", "?", "?"]}
    with pytest.raises(SetupError, match="line 2: year must be a number, not 'soon'"):
        parse("a.csv", "title,year,note\na,soon,", spec)
    with pytest.raises(SetupError, match=r"fields\.year\.default: must be a number"):
        declared(tmp_path, {"year": {"type": "number", "default": "none"}})


def test_goodbooks_loads_with_the_line_that_its_refusal_suggests(tmp_path):
    content, year = data_file("goodbooks/books.csv").read_bytes(), "original_publication_year"
    with pytest.raises(SetupError, match=r"line 221: .* default") as refusal:
        parse_catalogue(declared(tmp_path, {year: "number"}), "books.csv", content)
    spec = declared(tmp_path, yaml.safe_load(str(refusal.value).split("`")[1]))
    books = reversed(list(csv.DictReader(io.StringIO(content.decode()))))
    expected = {book["title"].strip(): float(book[year] or 0) for book in books}
    rows = parse_catalogue(spec, "books.csv", content)
    assert dict(zip(rows.items, rows.fields[year], strict=True)) == expected


SHOP = Catalogue(
    file="",
    item="sku",
    semantic_id="sid",
    fields={"price": "number", "in_stock": "number", "day": "text", "vector": "vector"},
    defaults={"price": 0.0},
)
SHOP_CSV = """sku,sid,price,in_stock,day,vector
7,1 2,19.99,TRUE,2026-01-31,"[0.5, -1]"
8,3 4,,false,,"[2.  1e-1]"
"""


def as_parquet(**changes):
    columns = {
        "SKU": pyarrow.array([7, 8]),
        "sid": [[1, 2], [3, 4]],
        "price": pyarrow.array([19.99, None], pyarrow.float32()),
        "in stock": [True, False],
        "day": [datetime.date(2026, 1, 31), None],
        "vector": pyarrow.array([[0.5, -1], [2, 0.1]], pyarrow.list_(pyarrow.float64(), 2)),
        "unused": [b"\xff", b""],
    }
    table = pyarrow.table({name: x for name, x in (columns | changes).items() if x is not None})
    parquet.write_table(table, stream := io.BytesIO(), row_group_size=1)
    return stream.getvalue()


def test_parquet_gives_what_csv_gives():
    rows = parse_catalogue(SHOP, "a.parquet", as_parquet())
    assert rows.fields == {"price": [19.99, 0], "in_stock": [1, 0], "day": ["2026-01-31", ""]}
    assert np.array_equal(rows.vectors["vector"], np.float32([[0.5, -1], [2, 0.1]]))
    assert rows.version() == parse("a.csv", SHOP_CSV, SHOP).version()
    assert rows.version() != parse("a.csv", SHOP_CSV.replace("-1]", "-2]"), SHOP).version()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (as_parquet()[:-20], "is not whole Parquet"),
        (as_parquet(day=None), "has no column day; it has SKU, sid"),
        (as_parquet(day=[b"a", b"\xff"]), "after row"),
        (as_parquet(SKU=["a", None]), "row 2: sku is empty"),
        (as_parquet(vector=[[1.0], [1.0, 2.0]]), "row 2: vector has 2 numbers"),
        (as_parquet(vector=[[1.0], [float("nan")]]), "row 2: vector holds NaN"),
        (as_parquet(vector=[[1.0], None]), "row 2: vector must be 1 to 65,536 numbers"),
        (as_parquet(vector=["1 2", "[1 ... 2]"]), "row 2: vector must be"),
    ],
    ids=range(8),
)
def test_faulty_parquet_is_refused_with_its_row(content, problem):
    with pytest.raises(SetupError, match=problem):
        parse_catalogue(SHOP, "a.parquet", content)
