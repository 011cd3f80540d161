"""What `attnfast.profile` returns."""

import base64
import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from attnfast.profiling import plot, table
from attnfast.profiling.machine import Rates
from attnfast.profiling.results import EAGER, FUSED, Row, Timing, growth_of
from attnfast.support import pictures
from attnfast.support.extras import MissingExtraError
from attnfast.support.saving import FilePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Profile:
    """It prints as a table. A notebook shows its plot too."""

    _settings: Mapping[str, object]
    _rates: Rates | None
    _rows: Sequence[Row]
    _advice: Sequence[str]
    _is_on_gpu: bool

    def __repr__(self) -> str:
        rows = self._rows
        blocks = [table.heading(self._settings, self._rates), table.totals(rows)]
        blocks += [table.device_use(rows)] if self._is_on_gpu else []
        blocks += [table.parts(rows, mode, self._rates) for mode in rows[0].timings]
        blocks += ["\n".join([table.paragraph(x, "- ") for x in self._advice])]
        return "\n\n".join(filter(None, blocks))

    def _repr_html_(self) -> str:
        text = f"<pre>{html.escape(repr(self))}</pre>"
        try:
            image = base64.b64encode(pictures.render(self._figure, "png")).decode()
        except MissingExtraError as error:
            return f"{text}<p>{html.escape(str(error))}</p>"
        return f'{text}<img src="data:image/png;base64,{image}" alt="Time by length and by part">'

    def save_plot(self, path: FilePath) -> None:
        """Draw the time against the length, and the parts stacked, as a .png or an .svg file."""
        pictures.save(self._figure, path)

    def _figure(self) -> "Figure":
        return plot.figure_of(self._rows)

    def to_dict(self) -> dict[str, Any]:
        """Everything that was measured, in what JSON can hold."""
        growths = {mode: growth_of(self._rows, mode) for mode in self._rows[0].timings}
        return {
            "settings": dict(self._settings),
            "rates": self._rates and self._rates._asdict(),
            "runs": list(map(_run_as_dict, self._rows)),
            "growth": {
                mode: x and x._asdict() | {"lengths": [*x.lengths]} for mode, x in growths.items()
            },
            "advice": list(self._advice),
        }


def _run_as_dict(row: Row) -> dict[str, Any]:
    run: dict[str, Any] = {"length": row.length}
    for mode, timing in ({EAGER: Timing(), FUSED: Timing()} | row.timings).items():
        own: dict[str, Any] = vars(timing) | {"parts": dict(timing.parts)}
        own["work"] = {name: x._asdict() for name, x in timing.work.items()}
        device = own.pop("device")
        own |= device._asdict() if device else dict.fromkeys(("busy_ms", "launches", "waits"))
        if mode == EAGER:
            del own["captures"], own["capture_seconds"]
        else:
            own["gain"] = row.gain_of(mode) if mode in row.timings else None
        run |= {f"{mode}_{name}": x for name, x in own.items()}
    return run
