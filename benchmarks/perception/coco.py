"""Start-up time and memory of the COCO data set on a generated file of train2017's size."""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness.command import print_row, print_table
from zerotrain.recipes.e2ec import CocoContours

IMAGES = 118_287
ANNOTATIONS = 860_001
WORKERS = 4
HEIGHT = 480
WIDTH = 640
MIB = 2**20


def segmentation(rng: np.random.Generator, crowd: bool) -> Any:
    """A crowd is a band of columns, each with one run. One object in nine has two polygons, of 24 points on average."""
    if crowd:
        counts = [100, *[80, HEIGHT - 80] * 250]
        return {"size": [HEIGHT, WIDTH], "counts": [*counts[:-1], HEIGHT * WIDTH - sum(counts[:-1])]}
    polygons = 2 if rng.random() < 1 / 9 else 1
    sizes = rng.integers(4, 45, size=polygons)
    return [(rng.random((size, 2)) * (WIDTH, HEIGHT)).round(2).ravel().tolist() for size in sizes]


def generate(root: Path) -> None:
    """The pictures are empty files: the benchmark reads annotations only."""
    rng = np.random.default_rng(0)
    images = [{"id": i, "file_name": f"{i:012d}.jpg", "height": HEIGHT, "width": WIDTH} for i in range(IMAGES)]
    for name in ("annotations", "train2017"):
        (root / name).mkdir(parents=True)
    for image in images:
        (root / "train2017" / str(image["file_name"])).touch()
    head = json.dumps({"images": images, "categories": [{"id": i, "name": f"class {i}"} for i in range(80)]})
    with (root / "annotations/instances_train2017.json").open("w") as file:
        file.write(head[:-1] + ', "annotations": [')
        for number in range(ANNOTATIONS):
            crowd = number % 86 == 0
            entry = {
                "segmentation": segmentation(rng, crowd),
                "area": rng.random() * 1e4,
                "iscrowd": int(crowd),
                "image_id": int(rng.integers(IMAGES)),
                "bbox": (rng.random(4) * HEIGHT).round(2).tolist(),
                "category_id": number % 80,
                "id": number,
            }
            if number:
                file.write(",")
            file.write(json.dumps(entry, separators=(",", ":")))
        file.write("]}")


def work(data: CocoContours, share: np.ndarray, barrier: Any) -> None:
    """What a sample does with its image's annotations."""
    for index in share:
        image = data.images[index]
        image.to_json(data.categories)
        for item in image.objects:
            for outline in item.outlines:
                outline.sum()
    barrier.wait()
    barrier.wait()


def data_pss(process: psutil.Process) -> int:
    """Without the libraries, whose share depends on what else the machine runs."""
    return sum(region.pss for region in process.memory_maps() if ".so" not in Path(region.path).suffixes)


def worker_memory(data: CocoContours, order: np.ndarray) -> tuple[int, int]:
    """With the workers done but alive: the largest one's USS, and the PSS of all and their parent together."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(WORKERS + 1, timeout=600)
    workers = [context.Process(target=work, args=(data, share, barrier)) for share in np.array_split(order, WORKERS)]
    for worker in workers:
        worker.start()
    barrier.wait()
    processes = [psutil.Process(worker.pid) for worker in workers]
    private = max(process.memory_full_info().uss for process in processes)
    together = sum(map(data_pss, [psutil.Process(), *processes]))
    barrier.wait()
    for worker in workers:
        worker.join()
    return private, together


def measure(root: Path) -> list[str]:
    idle = psutil.Process().memory_info().rss
    idle_pss = data_pss(psutil.Process())
    started = time.perf_counter()
    data = CocoContours(str(root))
    seconds = time.perf_counter() - started
    held = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    private, together = worker_memory(data, np.random.default_rng(0).permutation(len(data)))
    sizes = (peak - idle, held - idle, private, together - idle_pss)
    return [f"{seconds:.2f} s", *(f"{size / MIB:.0f} MiB" for size in sizes)]


def overviews(root: Path) -> str:
    data = CocoContours(str(root), size=512)
    started = time.perf_counter()
    data.survey(training=True)
    surveyed = time.perf_counter()
    for index in range(len(data)):
        data.sample_classes(index)
    return (
        f"The survey takes {surveyed - started:.1f} s, and all images' classes {time.perf_counter() - surveyed:.1f} s."
    )


def in_fresh_process(function: Callable[[Path], Any], root: Path) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, root).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, help="COCO as downloaded, or a new folder to keep the generated data")
    with tempfile.TemporaryDirectory() as scratch:
        root = parser.parse_args().data_root or Path(scratch, "data")
        os.environ["ZEROTRAIN_CACHE"] = str(Path(scratch, "cache"))
        if not root.exists():
            in_fresh_process(generate, root)
        print_table(["Start", "Time", "Peak", "Held", "One worker's own", "Rank and workers together"], [])
        for start in ("First", "Second", "Third"):
            print_row([start, *in_fresh_process(measure, root)])
        source = (root / "annotations/instances_train2017.json").stat().st_size
        cached = sum(path.stat().st_size for path in Path(scratch).glob("cache/coco/*"))
        print(f"The annotation file has {source / MIB:.0f} MiB, and the cache {cached / MIB:.0f} MiB.")
        print(in_fresh_process(overviews, root))


if __name__ == "__main__":
    main()
