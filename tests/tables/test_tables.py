import bz2
import gzip
import lzma
import zipfile
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from babel.dates import format_date

from parallel_ad.tables import grids
from parallel_ad.tables.files import DataFile, Options
from parallel_ad.tables.table import DataTable


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(text, target="level", series=True, path="data.csv", **options):
    if text is not None:
        Path(path).write_bytes(text.encode(options.get("encoding", "utf-8"), "surrogateescape"))
    return DataTable(DataFile(path, Options(**options)), [], [target], series)


def read(text, target="level", **options):
    return table(text, target, **options).numbers([target]).ravel().tolist()


def lines(header, rows):
    return "\n".join([header, *rows]) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        "day,level\na,1234.5\nb,-2",
        "\ufefflevel,day\r\n1234.5,a\r\n-2,b\r\n",
        "day,level\ra,1234.5\rb,-2\r",
        "day;level\na;1.234,5\nb;-2",
        "sep=;\nday;level\na;1\u00a0234,5\nb;\u22122",
        "day\tlevel\na\t1234,5\nb\t-2",
        'day, Level \n"a,\nb", "1,234.5"\nb, -2e0',
        "level\n1234,5\n(2)",
        "level\n1234.5\n-2\n\nSource: a gauge",
        "# level\n1234.5\n# a comment\n-2",
        "# day level\n1 1234.5\n2   -2",
        "Level\n\n,day,level,\n,a,1234.5,\n,,,\n,day,level,\n,b,-2,\n\nSource: a gauge",
        "day,level\n#1,1234.5\n#2,-2",
        'level\n"$1,234.50"\n($2.00)',
        "day;level\na;1.234,50 €\nb;2,00- €",
        "level\n\uff11234\uff0e5\n\uff0d2",
        "level\n1234.5%\n-2%",
        "level\n1.2345K\n-2",
        "level\n1234.5 mm\n-2 mm",
        "day,level\n,mm\na,1234.5\nb,-2\nSource: a gauge, a buoy, and others",
        "Price,level\nTicker,ABC\nDate,\n2026-01-02,1234.5\n2026-01-05,-2",
    ],
)
def test_spellings_of_one_table(text):
    assert read(text) == [1234.5, -2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("day,level\n", "no rows"),
        ("day,levle\n1,2", "no column 'level'. The nearest is 'levle'"),
        ("level,level\n1,2", "2 columns are named.*1 or 2"),
        ("1.5,2\n3.5,4", "no row of names.*from 1 to 2"),
        ("day,level\na,1\nb,\nc,3", "line 3, column 'level': the value is missing"),
        ('day,level\n"a\nb",1\nc,\nd,3', "line 4, column 'level': the value is missing"),
        ("level\n1\n2\n\n3", "line 4, column 'level': the value is missing"),
        ('level\n1\n""\n3\n4', "line 3, column 'level': the value is missing"),
        ("day,level\na,1\nb,NaN", r"line 3, column 'level': the value is missing \('NaN'\)"),
        ("level\n1\n#N/A\n2\n.", "line 3.*missing.*one of 2"),
        ("level\n1\n2\nthree", "line 4.*not a plain number"),
        ("level\n1\n2\x003", "line 3.*not a plain number"),
        ("level\nabout 1\n2", "line 2.*not a plain number"),
        ("level\n1.5\n1,23.5", "line 3.*not a plain number"),
        ("level\n1\n1_000", "line 3.*not a plain number"),
        ("day,level\na,1e999", "too large"),
        ("day,level\na,1,5", "line 2 has 3 cells"),
        ('day,level\na,"1\nb,2', "quote opens in line 2"),
        ("day;level\na;1.5\nb;2,5", "line 3.*not a plain number"),
        ("level\n12%\n13%\n0.14", "line 4.*not in the unit of '12%'"),
        ("level\n$12\n$13\n€14", "line 4.*not in the unit"),
        ("day;level\na;1,234", "'1,234' is ambiguous. Give --decimal"),
        ("day;level\na;1.234", "ambiguous"),
        ("Tag\tlevel\n01.02.2026\t1.001\n02.02.2026\t1.002", "line 2.*'1.001' is ambiguous"),
        ("level\n998\n1.001", "line 3.*ambiguous"),
        ("day,level\n01/02/2026,1\n02/01/2026,2", "depends on how '01/02/2026'.*--date-format"),
        ("day,level\n2026-01-01,1\nSubtotal,1\n2026-01-02,2", "line 3.*'Subtotal' is not a date"),
        ("day,level\n2026-01-01,1\n2026-01-02,1\n2026-13-03,2", "line 4.*not a date"),
        ("day,level\n" + "2026-01-01,1\n2026-01-02,2\n" * 2, "line 4.*comes twice.*oldest first"),
        ("day,level\n" + "2026-01-02,1\n" * 3 + "2026-01-01,2\n" * 3, "newest first.*twice"),
        ("Tag,level\n" + "".join(f"{k}.12,1\n" for k in (24, 23, 20, 18, 9, 2)), "newest row"),
        ("Datum,level\n" + "".join(f"{k * 14 % 31} gru 26,1\n" for k in range(31)), "shuffled"),
        ("KW\tlevel\n1.2026\t998\n2.2026\t1.001", "line 3.*ambiguous"),
        ("day,level\n" + "".join(f"{k} gru 2026,1\n" for k in range(9, 1, -1)), "newest row"),
        (",", "no rows"),
        ("day,level\n\udce9,1", "--encoding"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(text, message):
    with pytest.raises(ValueError, match=rf"^data\.csv: .*{message}"):
        read(text)


def test_the_rest_of_the_file_settles_the_decimal_mark():
    assert read("level\tPreis\n1.001\t2,5\n998\t3") == [1001, 998]
    assert read("level\tprice\n1.001\t2.5\n998\t3") == [1.001, 998]
    assert read("level\tUmsatz\n1.001\t1.234.567") == [1001]
    assert read("day,level\na,1.001") == read("level\n1.001") == [1.001]
    assert read('level\n"$1,001"') == [1001]


def test_digits_are_grouped_as_in_any_country():
    cells = ["1,234,567.50", "12,34,567.5", "1'234'567.5", "+1 234 567.5", "1.2345675M"]
    assert read(lines("day;level", [f"a;{cell}" for cell in cells])) == [1234567.5] * 5
    assert read("day;level\na;1,234.") == [1234]


def test_options_settle_it():
    assert read("day;level\na;1,234", decimal=",") == [1.234]
    assert read("day;level\na;1,234", decimal=".") == [1234]
    assert read("día\tlevel\né\t1", encoding="utf-16") == [1]
    assert read("day:level\na:1", separator=":") == [1]
    assert read("1,2,3\n4,5,6", "2", header_row=0) == [2, 5]
    assert read("7,9\n4,5", "9", header_row=1) == [5]
    assert read("day,level\na,1\nb,2\nTotal,3", rows=(3, 4)) == [2, 3]
    both_ways = "day,level\n01/02/2026,1\n02/01/2026,2"
    assert read(both_ways, date_format="%d/%m/%Y") == [2, 1]
    assert read(both_ways, date_format="%m/%d/%Y") == [1, 2]
    assert read(both_ways, order="newest-first") == [2, 1]
    assert read("day,level\n2026-01-02,1\n2026-01-01,2", order="oldest-first") == [1, 2]
    assert read("day,run,level\n2026-01-01,9,1\n2026-01-02,4,2", time=["run"]) == [2, 1]
    with pytest.raises(ValueError, match="no dates that can be read"):
        read(both_ways, date_format="%Y-%m-%d")


GERMAN = ["Jan.", "Feb.", "März", "Apr.", "Mai", "Juni", "Juli", "Aug.", "Sept.", "Okt.", "Nov."]
GERMAN += ["Dez."]
FRENCH = ["janv.", "févr.", "mars", "avr.", "mai", "juin", "juil.", "août", "sept.", "oct.", "nov."]
FRENCH += ["déc."]
HOURS = [datetime(2025, 12, 31) + timedelta(hours=k) for k in range(40)]
DAYS = [datetime(2025, 12, 10) + timedelta(k) for k in range(40)]
MONTHS = [datetime(2023 + k // 12, k % 12 + 1, 1) for k in range(40)]
YEARS = [datetime(1955 + k, 3, 20) for k in range(60)]


@pytest.mark.parametrize(
    ("header", "moments", "spell"),
    [
        *(
            ("when", DAYS, form)
            for form in (
                *("%Y-%m-%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d.%m.%y", "%b %d, %Y"),
                *("%d-%b-%y", "%A, %B %d, %Y", "%Y%m%d", "%Y/%m/%d", "%Y年%m月%d日"),
            )
        ),
        *(("when", MONTHS, form) for form in ("%Y-%m", "%b %Y", "%YM%m", "%m/%Y")),
        ("Monat", MONTHS, "%m.%Y"),
        ("when", YEARS, "%m/%d/%y"),
        ("Jahr", YEARS, "%Y"),
        ("", YEARS, "%Y"),
        ("season", YEARS, lambda t: f"{t.year}/{(t.year + 1) % 100:02}"),
        ("when", HOURS, "%Y-%m-%dT%H:%M:%S+01:00"),
        ("when", HOURS, "%m/%d/%Y %I:%M %p"),
        ("when", HOURS, "%m/%d/%Y %H:%M %p"),
        ("when", HOURS, "%a, %d %b %Y %H:%M GMT-05:00"),
        ("when", HOURS, lambda t: f"{t:%d.%m.%Y} {t.hour + 1}:00"),
        *(
            ("when", MONTHS, partial(format_date, format=form, locale=code))
            for code in ("en_GB", "de_AT", "fr", "es", "it", "nl")
            for form in ("full", "EEE d MMM y")
        ),
        ("when", MONTHS, partial(format_date, format="long", locale="pt")),
        ("when", MONTHS, lambda t: format_date(t, "LLL y", "de").replace("Mär", "Mrz")),
        ("when", MONTHS, lambda t: format_date(t, "LLLL y", "de").replace("ä", "ae")),
        ("when", HOURS, lambda t: f"{t:%d.%m.%Y %H:%M} - {t + timedelta(hours=1):%d.%m.%Y %H:%M}"),
        ("Datum;Uhrzeit", HOURS, "%d.%m.%Y;%H:%M"),
        ("date;hour", HOURS, "%Y-%m-%d;%H"),
        ("year;month;day", DAYS, "%Y;%m;%d"),
        ("when", DAYS[::7], "%G-W%V"),
        ("when", MONTHS[::3], lambda t: f"{t.year}Q{t.month // 3 + 1}"),
        ("when", MONTHS[::3], lambda t: f"{t.month // 3 + 1}. Quartal {t.year}"),
        ("when", MONTHS, lambda t: f"{t.day}. {GERMAN[t.month - 1]} {t.year}"),
        ("when", MONTHS, lambda t: f"{FRENCH[t.month - 1]}-{t.year}"),
        (";", MONTHS, lambda t: f"{t.year};{GERMAN[t.month - 1]}"),
        ("when", DAYS, lambda t: (t - datetime(1899, 12, 30)).days),
        ("when", HOURS, lambda t: (t - datetime(1970, 1, 1)) // timedelta(milliseconds=1)),
    ],
)
def test_a_series_is_read_oldest_first(header, moments, spell):
    written = [t.strftime(spell) if isinstance(spell, str) else spell(t) for t in moments]
    rows = [f"{when};{k}.5" for k, when in enumerate(written)]
    for order in (rows, rows[::-1], np.random.default_rng(0).permutation(rows)):
        assert read(lines(f"{header};level", order)) == [k + 0.5 for k in range(len(rows))]


def test_times_that_come_round_again_keep_their_order():
    hours = [f"2026-10-25 {hour:02}:{minute}" for hour in (1, 2, 2, 3) for minute in ("00", "30")]
    clocks = [f"{hour % 24}:00" for hour in range(20, 50)]
    months = [f"{t.year if t.month == 1 else ''};{t:%B}" for t in MONTHS]
    for header, times in (("when", hours), ("when", clocks), ("year;month", months)):
        rows = [f"{when};{k}" for k, when in enumerate(times)]
        assert read(lines(f"{header};level", rows)) == list(range(len(rows)))
    newest_first = [f"{when};{k}" for k, when in enumerate(hours)][::-1]
    assert read(lines("when;level", newest_first)) == list(range(8))


@pytest.mark.parametrize(
    ("header", "moments", "form"), [("week", DAYS[::7], "%V"), ("Tag", DAYS[10:32], "%d.%m")]
)
def test_numbers_that_start_again_at_new_year_are_not_sorted(header, moments, form):
    rows = [f"{t.strftime(form)};{k}" for k, t in enumerate(moments)]
    for order in (rows, rows[::-1]):
        assert read(lines(f"{header};level", order)) == list(range(len(rows)))


def test_a_date_of_two_parts_is_read_the_way_that_is_in_order():
    for moments, form in ((MONTHS, "%b-%y"), (DAYS[:20], "%b %d"), (DAYS, "%d.%m.")):
        rows = [f"{t.strftime(form)},{k}" for k, t in enumerate(moments)]
        assert read(lines("when,level", rows[::-1])) == list(range(len(rows)))


def test_a_statement_goes_by_the_date_that_it_is_sorted_by():
    booked, valued = (12, 13, 13, 14, 15, 16), (13, 12, 14, 15, 17, 16)
    rows = [f"{booked[k]}.01.2026;{valued[k]}.01.2026;{k}" for k in range(6)]
    assert read(lines("Buchung;Wert;level", rows)) == list(range(6))
    rows = [f"{k + 12}.01.2026;{k + 12}.01.2026;{k}" for k in range(6)]
    assert read(lines("Buchung;Wert;level", [*rows, "Saldo;18.01.2026;99"])) == list(range(6))


def test_a_dated_row_needs_no_row_number():
    rows = [f"{k or ''},2026-01-1{k},{k}.5" for k in range(8)]
    assert read(lines("n,date,level", rows)) == [k + 0.5 for k in range(8)]


def test_dates_that_a_spreadsheet_turned_round():
    rows = [f"{t:%d/%m/%Y},{k}" if t.day > 12 else f"{t:%Y-%d-%m},{k}" for k, t in enumerate(DAYS)]
    assert read(lines("when,level", rows)) == list(range(len(rows)))


def test_a_dash_with_a_currency_is_zero():
    assert read("level\n $1.50 \n $-   ") == read("level\n1,50 €\n-   €") == [1.5, 0]


def test_a_measurement_does_not_order_the_rows():
    assert read("sales per day,level\n45100,1\n31000,2\n52000,3") == [1, 2, 3]
    assert read("level,lap\n1,1:23\n2,1:19\n3,1:21") == [1, 2, 3]
    assert read("time,level\n61.2,1\n59.8,2\n60.3,3\n58.1,4\n66.0,5") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("series", [True, False])
@pytest.mark.parametrize(
    ("label", "closing"),
    [
        ("2026-01-1{}", ["Gesamt,8123.5"]),
        ("2026-01-1{}", ["Höchstwert,91.2", "Any label,3", "", "Stand: 24.12.2026"]),
        ("1{}.01.2026", [",8123.5"]),
        ("1{}.01.2026", ["Vom 10.01.2026 - 17.01.2026,8123.5"]),
        ("{}.5", ["Höchstwert,2.5"]),
        ("201{}", ["Veränderung in %,2.5"]),
        ("{}", ["Anything,2.5"]),
        ("town {}x", ["Moyenne,2.5", "Max,9"]),
        ("town {}x", ["The whole country,31"]),
    ],
)
def test_closing_rows_are_left_out_with_a_notice(label, closing, series):
    levels = [3, 1, 4, 1, 5, 9, 2, 6]
    rows = [f"{label.format(k)},{level}" for k, level in enumerate(levels)]
    found = table(lines("what,level", rows + closing), series=series)
    assert found.numbers(["level"]).ravel().tolist() == levels
    assert "Left out line 10 " in "\n".join(found.summary())


def test_rows_that_only_resemble_closing_rows_are_samples():
    assert read("name,level\nAda,5\nBo,1\nMax,3", series=False) == [5, 1, 3]
    assert read("kind,level\nmean,5\nother,1\nmean,3", series=False) == [5, 1, 3]
    assert len(read(lines("code,level", [f"{k}0,1" for k in range(9)] + ["2A,1"]))) == 10
    large = lines("name,a,b,level", ["x,7,3,1"] * 6 + ["y,8,2,6"])
    assert read(large, series=False) == [1] * 6 + [6]
    assert read("level\n1\n1\n2\n4\n8\n16\n32") == [1, 1, 2, 4, 8, 16, 32]
    assert read("ended,level\n2026-01-01,1\n2026-01-02,2\n,3\n,4", series=False) == [1, 2, 3, 4]


def test_columns_that_measure_nothing_are_no_features():
    rows = [
        f"{k},{k},{k * k},{46000 + k},{50000 + k**3},{k % 3}.5,n{k},,{k + 1},{k}.25"
        for k in range(12)
    ]
    found = table(lines(",Unnamed: 0,customerId,posted,salary,index,name,note,pos,level", rows))
    assert found.features(["level"]) == ["salary", "index"]
    summary = "\n".join(found.summary())
    for name in ("column 1", "Unnamed: 0", "customerId", "posted", "name", "note", "pos"):
        assert f"{name!r}" in summary.partition("Left out")[2]
    assert found.numbers(["customerId"])[3] == 9


def test_the_width_of_the_network_settles_doubtful_columns():
    rows = [f"{k},{1990 + k % 5},{k % 4}.5,${k % 3},{k}.25" for k in range(12)]
    found = table(lines("x,year,size,fee,level", rows), series=False)
    assert found.features(["level"]) == ["year", "size", "fee"]
    assert found.features(["level"], 4) == ["x", "year", "size", "fee"]
    rows = [f"{46000 + k**3 % 300},{k % 4}.5,{k}.25" for k in range(12)]
    found = table(lines("shipped,size,level", rows), series=False)
    assert found.features(["level"], 1) == ["size"]
    assert found.features(["level"], 2) == ["shipped", "size"]


@pytest.mark.parametrize(
    "text",
    [
        "7,1.5\n3,2.5",
        "7;1,5\n3;2,5",
        "7.0e0 1.5\n3.0e0 2.5",
        "2026-01-02,2.5\n2026-01-01,1.5",
        "A title\n\nred,1.5,2\nblue,2.5,2",
        "a,b\n2,1.5\n3,2.5",
    ],
)
def test_columns_have_numbers_with_or_without_a_header(text):
    assert read(text, "2") == read(text, "column 2") == [1.5, 2.5]


def test_numbers_may_be_names():
    assert read("0,1,2\n7.5,1.5,3\n3.5,2.5,4", "1") == [1.5, 2.5]
    assert read(",0\n0,1.5\n1,2.5", "0") == [1.5, 2.5]
    assert read("land,2025,2026\na,1.5,3\nb,2.5,4", "2025") == [1.5, 2.5]


def test_without_a_header_a_comma_may_be_decimal():
    with pytest.raises(ValueError, match="one number or two"):
        read("12,5\n13,75", "1")
    assert read("12,5\n13,75", "1", decimal=",") == [12.5, 13.75]
    assert read("12,5\n13,75", "1", separator=",") == [12, 13]


def zipped(data):
    with zipfile.ZipFile("packed", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", data)
    return Path("packed").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("", bytes),
        (".GZ", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zip", zipped),
    ],
)
def test_compressed_files_and_their_limit(suffix, pack, monkeypatch):
    path = Path(f"data.csv{suffix}")
    path.write_bytes(pack(b"level\n" + b"1\n" * 500))
    assert read(None, path=path.name) == [1] * 500
    monkeypatch.setattr(grids, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="over the limit of 1,000 bytes"):
        read(None, path=path.name)


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip", ".xlsx", ".xls"])
def test_a_file_that_is_not_what_its_name_says(suffix):
    with pytest.raises(ValueError, match=rf"^data\{suffix}: .*\{suffix} file"):
        read("level\n1", path=f"data{suffix}")


def test_one_long_line_cannot_fill_the_memory():
    with pytest.raises(ValueError, match=r"over the limit of .* cells"):
        read("a,level\n" + "1,2\n" * 10_000 + "," * 10_000)


def test_a_line_may_be_longer_than_the_csv_module_allows_by_default():
    assert read(lines("note,level", ["x" * 200_000 + ",1.5", "y,2.5"])) == [1.5, 2.5]


def test_a_workbook(monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the level"])
    for title, offset in (("North", 0), ("South", 1)):
        sheet = book.create_sheet(title)
        for row in (["A title"], [], [None, "day", "level", "share"]):
            sheet.append(row)
        sheet.append([None, date(2026, 1, 2), 1.002 + offset, 0.07, None, "a remark"])
        sheet.append([None, date(2026, 1, 1), 1.001, 0.125])
        sheet.append([None, "Summe", 2.003, 0.195])
        sheet["D4"].number_format = sheet["D5"].number_format = "0.0%"
    book.save("data.xlsx")
    assert read(None, path="data.xlsx") == [1.001, 1.002]
    assert read(None, path="data.xlsx", sheet="south") == [1.001, 2.002]
    assert read(None, "share", path="data.xlsx") == [12.5, 7]
    with pytest.raises(ValueError, match="nearest is 'South'"):
        read(None, path="data.xlsx", sheet="Soth")
    for limit in ("MAX_CELLS", "MAX_BYTES"):
        monkeypatch.setattr(grids, limit, 10)
        with pytest.raises(ValueError, match=r"^data\.xlsx: [^:]*over the limit of 10 "):
            read(None, path="data.xlsx")


GAUGE = [f"{2001 + k // 12} {k % 12 + 1} {300 + k}.5 {500 + k}.25" for k in range(30)]
LEVELS = [500.25 + k for k in range(30)]


@pytest.mark.parametrize("separator", [" ", ","])
@pytest.mark.parametrize(
    "top",
    [
        "# The|level|comes|last|in|each|row.",
        "# The|level|comes|last",
        "# Monthly|level|river|gauge",
        "# Source:|level|gauge|7b",
        "# raw|level",
        "# level|=|running|mean",
        "# 4|level|in|mm",
        "#source|level|mm|x\nyear|month|raw|stage",
        "# raw|level|low|high\nyear|month|raw|stage",
        "level\nyear|month|raw|stage",
        "Variable|level\nyear|month|raw|stage",
    ],
)
def test_a_word_above_the_table_names_no_column(top, separator):
    text = lines(top, GAUGE).replace("|", " ").replace(" ", separator).replace("#,", "# ")
    with pytest.raises(ValueError, match=r"line 1 .*--header-row|not a plain number"):
        read(text)
    assert read(text, "4") == LEVELS


@pytest.mark.parametrize(
    "top",
    [
        "# The level is in metres above the sea\nyear month raw level",
        "Mean level of the river by month\nyear month raw level",
        "# The level comes last.\n# year month raw level\n# ---- -----",
        "# year month raw level\n# - - m m",
        "# Columns: year month raw level",
        "% year month raw level",
        "#year month raw level",
        "# a level b c\nyear month raw level",
        "# One, two, three\n" * 40 + "year month raw level",
    ],
)
def test_the_header_is_the_line_that_fits_the_rows(top):
    assert read(lines(top, GAUGE)) == LEVELS


def test_a_header_row_that_is_given_is_believed():
    assert read(lines("# Year month raw level", GAUGE), header_row=1) == LEVELS


def test_a_number_among_the_data_names_no_column():
    with pytest.raises(ValueError, match="no column '7'"):
        read("a,b\n1,2\n7,3\n4,5", "7")
    Path("data.csv").write_text("a,b,level\n5,6,7\n1,2,3\n8,9,4")
    found = DataTable(DataFile("data.csv"), ["1", "2"], ["level"], series=False)
    assert found.numbers(["1", "level"]).tolist() == [[5, 7], [1, 3], [8, 4]]
    assert read("id,400,410\n1,0.5,1.5\n2,0.25,2.5", "410") == [1.5, 2.5]


DATED = [f"2026-01-1{k},{k}.5" for k in range(6)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Has,level,flow\nday,flow,level\na,1,2", "lines 1 and 2 both have 'level'"),
        ("day,level\n1,2\n2,5\nday,level,flow\n3,3,7\n4,1,7\n5,2,7", "line 4 has 3 cells"),
        ("day,level,,flow\n,min,max,mean\na,1,2,3\nb,4,5,6", "stands over several columns"),
        ("day level flow\n1 2.5 7\n2 8\n3 4.5 9", "line 3 has 2 cells, but the table has 3"),
        ("gauge name level flow\na 2.5 7\nb 4.5 9", "it has 4 words or cells"),
        ("day\t\tlevel\tflow\na\t2.5\t7\nb\t4.5\t9", "one tab between the names"),
        ("day,level,note\na,998,\nb,1,002,\nc,999,", "line 3 has 4 cells"),
        ('day,town,level\n1,Ulm,5\n2,",6\n3,",7\n4,Rom,8', "opens in line 3 closes in line 4"),
        (lines("day,level", [*DATED, "2026-01-1O,3"]), "line 8.*not a date"),
        (lines("day,level", [*DATED, ",3", ",4"]), "line 8.*not a date"),
        ("day,level\n1 Jan 2026,1\n2 Jan 2026,2\n3 Jna 2026,3", "line 4.*not a date"),
        ("level\n1\n0\n1\n2\n1\n1\n6", "line 8 has the sum.*--rows 2:7.*--rows 2: to keep"),
        (
            lines("town,day,level", [f"{town},{row}" for row in DATED for town in ("Ulm", "Rom")]),
            "'Rom', 'Ulm' in 'town', so it holds several series",
        ),
    ],
)
def test_a_guess_that_could_misplace_a_value_is_refused(text, message):
    with pytest.raises(ValueError, match=rf"^data\.csv: .*{message}"):
        read(text)


def test_rows_may_leave_out_a_last_column_of_words():
    assert read("day level flag\n1 2.5\n2 3.5 estimated\n3 1.5", separator=" ") == [2.5, 3.5, 1.5]
    assert read("day,level,note\n1,2.5\n2,3.5,dry\n3,1.5,") == [2.5, 3.5, 1.5]


def test_without_a_header_a_space_may_group_digits():
    with pytest.raises(ValueError, match=r"one number or two.*--separator space"):
        read("1 300.5\n2 301.5", "1")
    assert read("1 300.5\n2 301.5", "1", separator="\t") == [1300.5, 2301.5]
    assert read("998.5\n1 001.5", "1") == [998.5, 1001.5]


def test_a_title_in_a_workbook_names_no_column():
    book = openpyxl.Workbook()
    for row in (["Level"], [2001, 1.5], [2002, 2.5]):
        book.active.append(row)
    book.save("data.xlsx")
    with pytest.raises(ValueError, match="line 1 has 'level', but does not seem to name"):
        read(None, path="data.xlsx")


def later(first, second, **options):
    trained = table(first, **options)
    trained.numbers(["level"])
    Path("later.csv").write_text(second)
    found = DataTable(DataFile("later.csv", trained=trained.reading), ["level"], [], series=True)
    return found.numbers(["level"]).ravel().tolist()


@pytest.mark.parametrize(("first", "second"), [("12%", "0.12"), ("0.1", "12%"), ("5 mm", "5 cm")])
def test_a_later_file_in_another_unit_is_refused(first, second):
    with pytest.raises(ValueError, match=r"line 2, column 'level': it has .* in training"):
        later(f"level\n{first}", f"level\n{second}")


def test_a_later_file_may_spell_its_unit_otherwise():
    assert later("level\n$5", "level\n6") == later("level\n$5", "level\n6 USD") == [6]


def test_an_order_from_training_does_not_overrule_later_dates():
    newest_first = lines("day,level", DATED[::-1])
    assert later(newest_first, newest_first, order="newest-first") == [k + 0.5 for k in range(6)]
    with pytest.raises(ValueError, match="run the other way"):
        later(newest_first, lines("day,level", DATED), order="newest-first")
