import io

from support.results import point

from graphpdl.measure import sweep

POINTS = [point(1, 120, 100), point(16, 180, 120)]


def test_the_picture_shows_both_modes_and_the_floor_whatever_the_name():
    figure = sweep.draw("tokens", POINTS[::-1])
    lines = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert lines == {
        "plain edges": [[1, 120], [16, 180]],
        "programmatic edges": [[1, 100], [16, 120]],
        "bytes ÷ read ceiling": [[1, 80], [16, 80]],
    }
    figure.savefig(picture := io.BytesIO(), format="png")
    assert picture.getvalue().startswith(b"\x89PNG")


def test_the_table_has_a_row_for_each_size():
    rows = [line.split() for line in sweep.table("tokens", POINTS).splitlines()[1:]]
    assert rows == [
        ["1", "120.0", "100.0", "1.200×", "80.0%"],
        ["16", "180.0", "120.0", "1.500×", "66.7%"],
    ]
