import os
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from attnfast.rnnsearch import plots
from attnfast.support import fonts, pictures
from attnfast.support.errors import InputWarning

pytestmark = pytest.mark.filterwarnings("error")


def heat_map(*words):
    return lambda: plots.heat_map(words, ["a"], [[0.5] * len(words)])


@pytest.fixture
def installed(monkeypatch):
    """The paths of this machine's fonts, at first none."""
    paths = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    return paths


def save_font(path, character):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0)), pen.lineTo((500, 900)), pen.lineTo((900, 0)), pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "only"])
    font.setupCharacterMap({ord(character): "only"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "only": pen.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "only"], (1000, 0)))
    font.setupHorizontalHeader()
    font.setupNameTable({"familyName": "Triangle", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


def test_a_picture_ignores_the_users_style_and_leaves_it_in_force():
    plain = pictures.render(heat_map("cat"), "png")
    style = {"text.usetex": True, "font.family": ["Nowhere"], "savefig.dpi": 1e6, "font.size": 40}
    with matplotlib.rc_context(style):
        assert pictures.render(heat_map("cat"), "png") == plain
        assert {name: matplotlib.rcParams[name] for name in style} == style


@pytest.mark.parametrize(("backend", "kept"), [("of_a_notebook", None), ("pdf", "pdf")])
def test_any_mplbackend_draws_and_a_valid_one_still_serves_the_user(backend, kept):
    program = (
        "import os; from attnfast.support import pictures;"
        "image = pictures.render(lambda: pictures.new_figure()[0], 'png'); import matplotlib;"
        "print(image[1:4], matplotlib.get_backend(auto_select=False), os.environ['MPLBACKEND'])"
    )
    environment = os.environ | {"MPLBACKEND": backend}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed == f"b'PNG' {kept} {backend}\n"


def test_an_svg_holds_any_text_as_text(installed):
    words = ["大阪", "किताब", "<a>&amp;", "--", "$x^$", "bell\a"]
    svg = ElementTree.fromstring(pictures.render(heat_map(*words), "svg"))
    texts = {element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")}
    assert texts >= {*words[:-1], "bell\ufffd"}


def test_a_png_names_its_missing_fonts_once(installed):
    with pytest.warns(InputWarning, match="Noto Sans CJK and Noto Sans Devanagari,") as said:
        pictures.render(heat_map("大阪の", "किताब", "é"), "png")
    assert len(said) == 1


def test_a_font_serves_as_soon_as_it_is_installed(installed, tmp_path):
    with pytest.warns(InputWarning, match="no installed font has '大'"):
        boxes = pictures.render(heat_map("大"), "png")
    (tmp_path / "broken.ttf").write_bytes(b"no font")
    installed += [str(tmp_path / "broken.ttf"), save_font(tmp_path / "triangle.ttf", "大")]
    assert fonts.families_for("a大") == ([fonts.DEFAULT, "Triangle"], [])
    assert pictures.render(heat_map("大"), "png") != boxes


def test_a_matplotlibrc_that_stops_matplotlib_is_named(tmp_path):
    (tmp_path / "matplotlibrc").write_bytes("# réglages".encode("cp1252"))
    program = "from attnfast.support import pictures; pictures.check_picture('a.png')"
    environment = os.environ | {"MATPLOTLIBRC": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.stderr.endswith(b"cannot read your matplotlibrc: save it as UTF-8\n")
