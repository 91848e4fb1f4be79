"""A user's writers, and a metric that draws and shows texts."""

import json
import time
from pathlib import Path

from PIL import Image

from tests.toy import MeanError


def own(name, **arguments):
    return dict(type=f"{__name__}:{name}", **arguments)


class Drawing(MeanError):
    def __init__(self, broken=False):
        self.broken = broken

    def compute(self, records):
        return super().compute(records) | {"AP@0.5": 0.25}

    def sample_texts(self, records):
        return [dict(answer=f"<b>{len(records)}</b>\n# é")]

    def draw(self, predictions, batch, folder):
        for index in batch["index"].tolist():
            Image.new("RGB", (4, 4), "no colour" if self.broken else "red").save(folder / f"{index}.png")


class Diary:
    def open(self, start):
        self._note("open", start.id, start.step, start.config["optimizer"]["lr"])

    def write(self, records):
        for record in records:
            self._note("write", record)

    def write_pictures(self, step, pictures):
        self._note("pictures", step, {name: path.is_file() for name, path in pictures.items()})

    def close(self, status):
        self._note("close", status)

    def _note(self, *event):
        with Path("diary.jsonl").open("a") as file:
            print(json.dumps(event), file=file)


class Unreliable:
    def __init__(self, method, fault):
        setattr(self, method, self._stall if fault == "stall" else self._fail)

    def write(self, records):
        records[0].clear()

    def _stall(self, *_arguments):
        time.sleep(3600)

    def _fail(self, *_arguments):
        raise ConnectionError("the server is down")


class Misspelt(Diary):
    def write_picture(self, step, pictures):
        pass

    write_pictures = None
