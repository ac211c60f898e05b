import pytest

pytest.importorskip("matplotlib")

from accl.bench import plots


@pytest.mark.parametrize("letters", [4, 20, 70])
def test_a_legend_fits_its_picture(tmp_path, letters):
    with plots.drawing(tmp_path / "plot.png", 7.8, 4) as figure:
        panel = figure.subplots()
        for number in range(6):
            panel.plot([1, 2], label=str(number).rjust(letters, "N"))
        plots.add_legend(figure, [panel])
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert len(legend.get_texts()) == 6
    assert 0 <= box.x0 < box.x1 <= figure.bbox.width
