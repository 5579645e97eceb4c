"""CSV, ARFF and Parquet files as people have them."""

import gzip
import io
import re
import unicodedata
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from legendretron_fast._files import files, limits
from legendretron_fast._files.data import Layout, Request

HEADER = "mass,Größe,label\n"
BODY = "0.5,1234.5,café\n-2,0.001,007\n3,4,n-a\n1e-3,20000.25,1e3\n"
CLEAN = HEADER + BODY
X = [[0.5, 1234.5], [-2, 0.001], [3, 4], [0.001, 20000.25]]
Y = ["café", "007", "n-a", "1e3"]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
ARFF = """% masses
@RELATION things
@attribute mass real
@attribute 'Größe' NUMERIC
@attribute label {café, '007', n-a, 1e3}

@data
"""
FRAME = pd.DataFrame(X, columns=["mass", "Größe"]).assign(label=Y)


def cells(pattern, text=CLEAN):
    return re.sub(r"[^,\n]+", pattern, text)


def parquet(table, **options):
    table = pa.Table.from_pandas(table) if isinstance(table, pd.DataFrame) else pa.table(table)
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


# Each has the number of its first row.
VARIANTS = {
    "clean": (CLEAN, 2),
    "crlf": (CLEAN.replace("\n", "\r\n"), 2),
    "cr": (CLEAN.replace("\n", "\r"), 2),
    "no last newline": (CLEAN.rstrip(), 2),
    "semicolons": (CLEAN.replace(",", ";"), 2),
    "tabs": (CLEAN.replace(",", "\t"), 2),
    "bars": (CLEAN.replace(",", "|"), 2),
    "german excel": ("\ufeff" + GERMAN.replace("\n", "\r\n"), 2),
    "excel's unicode text": (GERMAN.replace(";", "\t").encode("utf-16"), 2),
    "excel's hint": ("sep=;\n" + GERMAN, 2),
    "quoted decimal commas": (re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN), 2),
    "thousands commas": (CLEAN.replace("1234.5", '"1,234.5"'), 2),
    "thousands points": (GERMAN.replace("1234", "1.234").replace("20000", "20.000"), 2),
    "thousands spaces": (GERMAN.replace("1234", "1\u202f234").replace("20000", "20 000"), 2),
    "thousands apostrophes": (CLEAN.replace("1234", "1’234").replace("20000", "20'000"), 2),
    "all quoted": (cells(r'"\g<0>"'), 2),
    "spaces before quotes": (cells(r' "\g<0>"'), 2),
    "padded": (cells(r"  \g<0> "), 2),
    "typographic minus": (CLEAN.replace("-2", "−2"), 2),
    "full-width digits": (CLEAN.replace("1234", "１２３４"), 2),
    "accents apart": (HEADER + unicodedata.normalize("NFD", BODY), 2),
    "upper-case name": (CLEAN.replace("label", " LABEL"), 2),
    "numpy's header": ("# " + CLEAN, 2),
    "title": ("Survey, spring; 2024\n\n" + CLEAN, 4),
    "title from a sheet": ("Survey;;\n;;\n" + GERMAN, 4),
    "title that names the label": ("label\nrows: 4,5\n" + CLEAN, 4),
    "row of groups": ("measures,,class\n" + CLEAN, 3),
    "empty rows": ("\n" + HEADER + "\n,,\n \n" + BODY + ",,\n\n", 6),
    "comment": (HEADER + "# first batch\n" + BODY, 3),
    "empty columns around": (re.sub(r".+", r",\g<0>,,", CLEAN), 2),
    "separator after each row": (HEADER + BODY.replace("\n", ",\n"), 2),
    "separator after one row": (CLEAN.replace("007", "007,"), 2),
    "spaces": (CLEAN.replace(",", "  "), 2),
    "arff": (ARFF + BODY.replace("007", " '007'"), 8),
    "gzip": (gzip.compress(GERMAN.encode()), 2),
    "pandas": (FRAME.to_csv(), 2),
    "pandas, twice": (FRAME.reset_index(names="Unnamed: 0").to_csv(), 2),
    "pandas in german": (FRAME.to_csv(sep=";", decimal=",", index=False), 2),
    "r": (FRAME.set_axis(list("1234")).to_csv(quoting=2), 2),
    "parquet": (parquet(FRAME), 1),
    "parquet with an index": (parquet(FRAME.set_axis(pd.Index([7, 2, 9, 4], name="key"))), 1),
    "parquet with categories": (parquet(FRAME.astype({"label": "category"}), row_group_size=3), 1),
}


@pytest.fixture
def read(tmp_path):
    def read(content, label="label", names=None, model=None, **request):
        (path := tmp_path / "rows").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        if names:
            model = Layout(len(names), kinds=dict.fromkeys(names, "number"), gaps=True)
        data = files.read(path, Request(label, **request), model)
        return data._replace(X=data.X.to_numpy(), layout=data.layout._replace(kinds=list(data.X)))

    return read


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_reads_as_the_clean_file(read, name):
    content, first = VARIANTS[name]
    data = read(content)
    assert (data.X.tolist(), data.y.tolist()) == (X, Y)
    assert data.rows.tolist() == list(range(first, first + 4))
    for_model = read(content, names=["größe", "Mass"])
    assert for_model.X[:, ::-1].tolist() == X


def test_rows_have_the_numbers_that_a_spreadsheet_shows(read):
    data = read(
        'Title\nx,text,label\n1,"two\nlines",a\n\n2,"a ""b"", c",b\n,,\n3,,c', drop=["text"]
    )
    assert (data.rows.tolist(), data.X.tolist()) == ([3, 5, 7], [[1], [2], [3]])


@pytest.mark.parametrize(
    "labels",
    [
        ["007", "7", "NA", "1e3", "1000", "nan", "None", "TRUE", "true", "#N/A", "1.0", "1"],
        ["007", "7"],
        ["+1", "1", "-0", "0"],
        ["a,b", 'say "x"', "x;y", "two\nlines", "=1+1", "猫", "a:b"],
        ["9" * 30, "1"],
    ],
)
@pytest.mark.parametrize("save", [lambda frame: frame.to_csv(index=False), parquet])
def test_labels_stay_text_as_written(read, save, labels):
    assert (
        read(save(pd.DataFrame({"label": labels, "x": 0.5})), spellings="keep").y.tolist() == labels
    )


def test_whole_numbers_sort_as_in_the_other_formats(read):
    for content in "x,label\n1,10\n2,-2\n", parquet({"x": [1, 2], "label": [10.0, -2.0]}):
        assert read(content).y.tolist() == [10, -2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1\n" + BODY, "row 6: it has only 1 of the table's 3 cells.*--skip-rows 6"),
        (CLEAN + "-,1,a\n", "row 6, column 'mass': '-' is not a finite.*--missing '-'.*--drop"),
        (CLEAN + "(2),1,a\n(3),1,a\n", "row 6, column 'mass': '.2.' is not a finite number"),
        ("x,label\n5%,a\n7%,b\n", "row 2, column 'x': '5%' is not a finite number"),
        (HEADER + "kg,cm,text\n" + BODY, "row 2, column 'mass': 'kg' .*--skip-rows 2"),
        (CLEAN + "1,2,NA\n", "row 6, .* 'NA' may be a missing one.*--skip-unlabelled"),
        (CLEAN + "1,2,Café\n", "row 6, .* differs only in spelling.*--spellings merge"),
        ("x,label\n1,1\n2,1.0\n", "row 3, .* '1.0' differs only in spelling from '1'"),
        (CLEAN + "\nname,town,age\n", "row 7: .* the start of another table.*--skip-rows 7-"),
        (HEADER + "1,2,a\n" * 9 + "9,18,Gesamt\n", "row 11: it holds the sums of the rows above"),
        (BODY + CLEAN, "row 1: it looks like a row of the table, but the header seems to be row 5"),
        (ARFF + "1,2\n", "line 8: it has 2 values for ARFF's 3 attributes"),
        (ARFF + "{3 1}\n", "line 8: '3 1' is not an attribute's index"),
        (ARFF.replace("real", "relational"), "line 3: .* is not ARFF's"),
        (CLEAN + "1e999,1,a\n", "row 6, column 'mass': '1e999' is not a finite number"),
        (CLEAN + "5 kg,1,a\n", "row 6, column 'mass': '5 kg' is not a finite number"),
        (CLEAN + "0x10,1,a\n", "row 6, column 'mass': '0x10' is not a finite number"),
        (CLEAN + "1 2,1,a\n", "row 6, column 'mass': '1 2' is not a finite number"),
        (CLEAN + "1,2,\n1,2, \n", "row 6, column 'label': the label is blank, as it is in 1 more"),
        (CLEAN + CLEAN, "row 6: it repeats the header"),
        (CLEAN + "1,5,2,a\n", "row 6: it has a value in column 4, but the table has 3"),
        (HEADER + "0,5,1,5,a\n", "row 2: it has a value in column 5"),
        (CLEAN + '"1,5",2,a\n', "row 6, .* has a decimal comma, but row 2, .* has '0.5'"),
        (GERMAN + "1.5;2;a\n", "row 6, .* has a decimal point, but row 2, .* has '0,5'"),
        (CLEAN + '1,2,"a\n' + BODY, "quote .*closed"),
        (CLEAN + '1,2,"a\n3,4,b\n5,6,"c\n', "row 6: its quote is not closed"),
        ("x,,label\n1,2,a\n", "row 2: column 2 has a value but no name"),
        ("x,x,label\n1,2,a\n", "columns 1 and 2 are both named 'x'"),
        ("x,Label,LABEL\n1,a,b\n", "columns 2 and 3 are both named 'label'"),
        ("x,y,kind\n1,2,a\n", "no column 'label' for the labels. Its columns are 'x', 'y', 'kind'"),
        ("label\na\n", "no column left for the features"),
        ("1,2,3\n4,5,6\n", "If it has no header, give --label the column's number"),
        (HEADER, "has a header but no rows"),
        ("", "is empty"),
        ("1 1:5\n2 2:1\n", "is LIBSVM text, and --label"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "Save a spreadsheet as CSV"),
        (parquet({"x": [1, np.inf], "label": [1, 2]}), "row 2, column 'x': 'inf' is not a finite"),
        (parquet({"x": ["1", "b"], "label": [1, 2]}), "row 2, column 'x': 'b' is not a finite"),
        (parquet({"x": [1, 2], "label": ["a", None]}), "row 2, column 'label': the label is blank"),
        (parquet({"x": [1, 2], "label": [1, 0.5]}), "row 2, .* 0.5 must be a whole number or text"),
        (parquet({"x": [1], "label": [[1]]}), "column 'label': it holds list"),
        (parquet({"x": [[1, 2], [3]], "label": [1, 2]}), "row 2, column 'x': its list has 1"),
        (parquet(FRAME)[:-20], "damaged or cut short"),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_an_error_names_the_place_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=f"rows.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [
        ("x;label\n1.234;a\n", 1.234, 1234),
        ("x;label\n1,234;a\n", 1234, 1.234),
        ('x,label\n"1,234",a\n', 1234, 1.234),
        ("x\tlabel\n6.000\ta\n12\tb\n", 6, 6000),
    ],
)
def test_a_mark_that_may_group_thousands_is_not_guessed(read, content, point, comma):
    with pytest.raises(ValueError, match=r"row 2, column 'x': .* is ambiguous.*--decimal comma"):
        read(content)
    assert [read(content, decimal=mark).X[0, 0] for mark in ("point", "comma")] == [point, comma]


def test_three_decimals_are_plain_where_nothing_speaks_against_them(read):
    for content in "x,label\n1.234,a\n2,b\n", "x\tlabel\n1.234\ta\n", "x;y;label\n1,234;0,5;a\n":
        assert read(content).X[0, 0] == 1.234


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1252", "café"), ("cp1251", "кошка"), ("cp932", "表")]
)
def test_a_code_page_must_be_named(read, encoding, label):
    content = f"x,label\n1,a\n2,{label}\n".encode(encoding)
    with pytest.raises(ValueError, match=r"row 3, column 'label': .* not UTF-8.*--encoding"):
        read(content)
    assert read(content, encoding=encoding).y.tolist() == ["a", label]


def test_a_code_page_does_no_harm_in_a_column_that_is_left_out(read):
    content = "x,who,label\n1,José,a\n".encode("cp1252")
    assert read(content, drop=["who"]).X.tolist() == [[1]]
    for request in {}, {"drop": ["who"], "copy": ["who"]}:
        with pytest.raises(ValueError, match=r"row 2, column 'who': .* not UTF-8"):
            read(content, **request)


def test_columns_are_left_out_by_name(read):
    content = 'ID,"a,b",text,x,label\n1,2,one,3,a\n2,5,two,6,b\n'
    assert read(content, drop=["id,TEXT", "a,b"]).X.tolist() == [[3], [6]]
    assert read(content, drop=["1,2,3"]).X.tolist() == [[3], [6]]
    for drop, message in ("name", "no column 'name' to drop"), ("label", "--label and --drop"):
        with pytest.raises(ValueError, match=message):
            read(content, drop=[drop])


@pytest.mark.parametrize(
    "footer", ["Total,10,\n", ",10,Total\n", "Source: our survey\n", "\nSource: our survey,,\n"]
)
@pytest.mark.parametrize("unlabelled", [False, True])
def test_totals_and_notes_below_are_refused_until_a_flag_settles_them(read, footer, unlabelled):
    content, row = "id,x,label\n1,4,a\n2,6,b\n" + footer, 3 + footer.count("\n")
    request = {"drop": ["id"], "unlabelled": unlabelled}
    with pytest.raises(ValueError, match=f"row {row}: .*--skip-rows {row}.*--all-rows"):
        read(content, **request)
    data = read(content, skip_rows=[range(row, 99)], **request)
    assert data.X.tolist() == [[4], [6]] and data.notes[0].endswith(f"as asked: row {row}")
    assert read(content, drop=["id"], unlabelled=True, all_rows=True).rows.tolist() == [2, 3, row]


def test_a_class_may_be_called_total(read):
    assert read("label,x\ntotal,1\npart,2\ntotal,3\n").X.tolist() == [[1], [2], [3]]


def test_labels_that_look_alike_are_merged_or_kept(read):
    content = "x,label\n1,Cat\n2,cat\n3,cat\n4,a\n5,A\n"
    assert read(content, spellings="merge").y.tolist() == ["cat", "cat", "cat", "a", "A"]
    assert read(content, spellings="keep").y.tolist() == ["Cat", "cat", "cat", "a", "A"]


def test_rows_without_a_label_are_named_as_they_are_left_out(read):
    data = read("x,label\n1,3\n2,NA\n3,\n4,5\n", missing=["NA"], skip_unlabelled=True)
    assert (data.X.tolist(), data.y.tolist()) == ([[1], [4]], [3, 5])
    assert data.notes[0].endswith("without a label: row 3, 4")


def test_missing_cells(read):
    content = "x,y,label\n,1,a\nNA,2,a\n?,-999,a\nnone,4,b\n5,5,b\n"
    gaps = np.isnan(read(content, missing=["none", "-999"]).X)
    assert gaps.T.tolist() == [[1, 1, 1, 1, 0], [0, 0, 1, 0, 0]]
    lists = parquet({"x": [[1, None], None, [3, 4]], "label": [1, 2, 3]})
    np.testing.assert_array_equal(read(lists).X, [[1, np.nan], [np.nan] * 2, [3, 4]])


def test_numbers_among_words_may_be_categories(read):
    content = "doors,label\n" + "2,a\n4,b\n5more,a\n" * 3
    assert read(content).X[:3, 0].tolist() == ["2", "4", "5more"]
    assert read("zip,label\n007,a\n", kinds={"zip": "category"}).X.tolist() == [["007"]]


@pytest.mark.parametrize("separator", ",;\t ")
def test_a_file_without_a_header_has_its_label_given_by_number(read, separator):
    content = "1,0.5,b\n3,4,a\n5,3,b\n".replace(",", separator)
    data = read(content, label="3")
    assert (data.X.tolist(), data.y.tolist()) == ([[1, 0.5], [3, 4], [5, 3]], list("bab"))
    assert read(f"u{separator}v{separator}w\n{content}", label="3").X.tolist() == data.X.tolist()


def test_a_first_row_that_may_be_a_header_is_not_guessed(read):
    content = "red,small,oak\ngreen,large,elm\nred,large,elm\n"
    with pytest.raises(ValueError, match=r"row 1: it may be a header.*--header 1, or --header 0"):
        read(content, label="3")
    assert [len(read(content, label="3", header=row).y) for row in (0, 1)] == [3, 2]


def test_a_slip_in_the_first_row_does_not_make_it_a_header(read):
    with pytest.raises(ValueError, match=r"row 1, column 'column 1': '#DIV/0!' is not a finite"):
        read("#DIV/0!,1,a\n2,5,b\n3,1,a\n", label="3")


def test_stray_quotes_are_settled_by_a_flag(read):
    content = 'text\tlabel\n"no login\ta\nslow\tb\nit is 24"\tc\n'
    with pytest.raises(ValueError, match=r"row 2: its quote is not closed.*--quotes no"):
        read(content)
    assert read(content, quotes="no").y.tolist() == list("abc")
    assert read(content, quotes="yes").y.tolist() == ["c"]
    assert len(read('text,label\n"Hello, you\nBye, now",a\n').y) == 1


def test_arff_has_sparse_rows_strings_and_declared_categories(read):
    head = "@relation r\n@attribute n integer\n@attribute c {1,2}\n@attribute 'a b' string\n"
    rows = "?,2,'it\\'s, ok',yes\n% between\n{0 7, 2 \"x, y\"}\n"
    data = read(head + "@attribute label{no,yes}\n@data\n" + rows)
    assert data.X[:, 1:].tolist() == [["2", "it's, ok"], ["1", "x, y"]]
    assert (data.y.tolist(), data.rows.tolist()) == (["yes", "no"], [7, 9])
    assert np.isnan(data.X[0, 0]) and data.X[1, 0] == 7


def test_parquet_with_uuid_labels_and_tensors(read):
    keys, images = [uuid.UUID(int=1), uuid.UUID(int=2)], np.arange(12.0).reshape(2, 2, 3)
    labels = pa.array([key.bytes for key in keys], pa.uuid())
    data = read(
        parquet({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images), "label": labels})
    )
    assert (data.X.tolist(), data.y.tolist()) == (images.reshape(2, 6).tolist(), [*map(str, keys)])


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize("save", [lambda frame: frame.to_csv(index=False), parquet])
def test_a_column_of_embeddings(read, save, kind):
    vectors = np.arange(120).reshape(3, 40) / 8 - 3
    content = save(
        pd.DataFrame({"vector": list(map(kind, vectors.tolist())), "label": list("aba")})
    )
    data = read(content)
    assert data.X.tolist() == vectors.tolist() and data.layout.kinds[7] == "vector[7]"
    assert read(content, names=data.layout.kinds).X.tolist() == vectors.tolist()
    with pytest.raises(ValueError, match="'vector' has 40 values in a row, but the model has 39"):
        read(content, names=data.layout.kinds[:-1])


def test_pandas_numbers_the_columns_of_an_array(read):
    content = pd.DataFrame(X).assign(label=Y).to_csv(index=False)
    assert read(content).X.tolist() == X
    unlabelled = pd.DataFrame(X).to_csv(index=False)
    assert read(unlabelled, names=["0", "1"], unlabelled=True).X.tolist() == X


def test_flags_are_ones_and_zeros(read):
    texts = "x,label\nTRUE,a\nFalse,b\n", "x;label\nWAHR;a\nFALSCH;b\n", "x;label\nИСТИНА;a\nЛОЖЬ;b"
    for content in *texts, parquet({"x": [True, False], "label": [1, 2]}):
        assert read(content).X.tolist() == [[1], [0]]


def test_a_models_columns_are_found_among_others(read):
    assert read("note,b,a\nhello,1,2\n", names=["a", "b"], unlabelled=True).X.tolist() == [[2, 1]]
    assert read("a\n1\n2\n", names=["a"], unlabelled=True).X.tolist() == [[1], [2]]
    for names in ["a", "c"], ["a", "A"]:
        with pytest.raises(ValueError, match=f"no column '{names[1]}', which the model needs"):
            read("b,a\n1,2\n", names=names, unlabelled=True)


@pytest.mark.parametrize("content", [CLEAN, parquet(FRAME)], ids=["csv", "parquet"])
@pytest.mark.parametrize("limit", ["COLUMNS", "ENTRIES", "LINES", "LABEL_LENGTH"])
def test_limits(read, monkeypatch, content, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(ValueError, match=r"rows.* limit (of|is) 2"):
        read(content)


def test_the_entries_of_lists_count_as_cells(read, monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", 5)
    with pytest.raises(ValueError, match="rows has 6 cells, and the limit is 5"):
        read(parquet({"x": [[1] * 3], "y": [[2] * 3], "label": [1]}))


@pytest.mark.parametrize("bit", [1, 4])
def test_damaged_parquet_is_read_or_refused_by_name(read, bit):
    """Some of pyarrow's accessors abort the process on a damaged footer."""
    whole, refused = parquet({"x": [0.5], "label": ["a"]}, store_schema=False), 0
    for at in range(len(whole)):
        try:
            read(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
        except ValueError as error:
            refused += 1
            assert "rows" in str(error)
    assert refused
