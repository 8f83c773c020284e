"""How the benchmarks' figures are summed up and written. Nothing is measured."""

import re

import pytest

from benchmarks import report
from benchmarks.tables import tables


def record(*times, **more):
    return {"rounds": {order: [time] for order, time in zip(("first", "last"), times, strict=False)}, **more}


def table(**cases):
    facts = tables("cuda")[0]._asdict() | {"hardware": "a card", "versions": {"PyTorch": "2"}}
    by_engine = {n: dict(zip(("dparrays", "Eager", "Inductor"), c, strict=True)) for n, c in cases.items()}
    return facts | {"inputs": dict.fromkeys(cases, "1"), "cases": by_engine}


@pytest.mark.parametrize(
    ("ours", "inductor", "expected"),
    [
        (record(2, 1), record(6), [2, 4]),
        (record(2), record(1), [0.5]),
        (record(2), record(error="limit"), [1]),
        (record(8), record(1, difference=float("nan")), [0.5]),
        (record(2, difference=1), record(6), []),
    ],
)
def test_a_speed_up_is_over_the_fastest_sound_peer_in_its_better_order(ours, inductor, expected):
    found = table(model=(ours, record(8, 4), inductor))
    assert report.speed_ups(found, found["cases"]["model"]) == expected


def test_only_the_measured_tables_are_written(tmp_path, monkeypatch):
    other = "<!-- cpu training -->\nkept\n<!-- end -->\n"
    (page := tmp_path / "page.md").write_text(f"{other}<!-- cuda training -->\nstale\n<!-- end -->\nprose")
    monkeypatch.setattr(report, "PAGES", [page])
    peers = record(4), record(8)
    found = table(a=(record(1), *peers), b=(record(4), *peers), c=(record(error="crash"), *peers))
    report.write_pages("cuda", {"training": found})
    text = page.read_text()
    assert text.startswith(other)
    assert text.endswith("**2.00 (2 of 3 cases)** |\n\n<!-- end -->\nprose")
    assert "| c | 1 | failed | 4 | 8 |  |" in text
    assert "stale" not in text


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_table_has_its_place_on_the_page(device):
    places = re.findall(rf"<!-- {device} (\S+) -->", report.PAGES[1].read_text())
    assert sorted(places) == sorted(table.name for table in tables(device) if not table.on_request)
