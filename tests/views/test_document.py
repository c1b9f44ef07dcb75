import io

from adapterbench.views.document import Grid
from adapterbench.views.terminal import print_blocks
from adapterbench.views.text import console


def test_a_wide_table_goes_on_with_only_the_rows_that_have_more():
    screen = console(buffer := io.StringIO())
    screen.width = 20
    rows = [{"Name": "a", "Adapter": "1", "Unquantized": "2"}, {"Name": "b"}]
    print_blocks(screen, [Grid.of(rows)])
    assert [line.split() for line in buffer.getvalue().splitlines()] == [
        *(["Name", "Adapter"], ["a", "1"], ["b", "-"], []),
        *(["Name", "Unquantized"], ["a", "2"]),
    ]
