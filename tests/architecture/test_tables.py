from pathlib import Path

import pytest

from parallel_ad.architecture import tables
from parallel_ad.architecture.tables import DataFile, Table


def read(text, **options):
    Path("data.csv").write_bytes(text.encode(options.get("encoding", "utf-8"), "surrogateescape"))
    table = Table(DataFile("data.csv", **options), ["level"])
    table.check_oldest_first()
    return table.numbers(["level"]).ravel().tolist()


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
        "# level\n1234.5\n# a comment\n-2",
        "Level\n\n,day,level,\n,a,1234.5,\n,,,\n,day,level,\n,b,-2,\n\nSource: a gauge",
        "day,level\n#1,1234.5\n#2,-2",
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
        ("level,level\n1,2", "2 columns are named"),
        ("day,level\na,1\nb,\nc,3", "line 3, column 'level': the value is missing"),
        ("day,level\na,1\nb,NaN", "line 3, column 'level': 'NaN' is not a plain number"),
        ("level\n1\n#N/A\n2", "line 3.*not a plain number"),
        ("day,level\na,1e999", "too large"),
        ("day,level\na,1,5", "line 2 has 3 cells"),
        ("day;level\na;1.5\nb;2,5", "line 3.*not a plain number"),
        ("day;level\na;1,234", "'1,234' is ambiguous. Give --decimal"),
        ("day;level\na;1.234", "ambiguous"),
        ("day,level\na,1\nb,2\nTotal,3", "line 4 is a 'Total' row"),
        ("day,level\n2020-01-02,1\n2020-01-01,2", "line 3.*oldest first"),
        ("day,level\n\udce9,1", "--encoding"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(text, message):
    with pytest.raises(ValueError, match=rf"^data\.csv: .*{message}"):
        read(text)


def test_options_settle_it():
    assert read("day;level\na;1,234", decimal=",") == [1.234]
    assert read("day;level\na;1,234", decimal=".") == [1234]
    assert read("día\tlevel\né\t1", encoding="utf-16") == [1]


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(tables, "MAX_CSV_BYTES", 5)
    with pytest.raises(ValueError, match="over the limit"):
        read("level\n1")
