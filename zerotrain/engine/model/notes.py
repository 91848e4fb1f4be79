"""What an engine tells the user about where it departs from what was asked, or from a plain loop."""

from zerotrain.utils import departures


class Notes:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.departed: set[str] = set()
        self._departures = departures.current()

    def add(self, line: str) -> None:
        if line not in self.lines:
            self.lines.append(line)

    def depart(self, name: departures.Departure, problem: str, way_out: str) -> None:
        """Refuse a departure from the plain loop, or note the first of a kind that the user accepts."""
        if name not in self.departed:
            self._departures.require(name, problem, way_out)
            self.departed.add(name)
            self.lines.append(problem)
