"""What a run with the faulty project has left behind."""

import contextlib
import json
import os

import psutil


def result(project, run="run"):
    """Everything that a fault must not change."""
    info, folder = project.info(run), project.folder / run
    return {
        "weights": {path.name: path.read_bytes() for path in folder.glob("*.safetensors")},
        "steps": [(r["step"], r["loss"], r["lr"], r.get("bad_samples")) for r in project.records(run)],
        "scores": [(r["step"], r["error"]) for r in project.records(run, "val")],
        "diary": json.loads((folder / "diary.json").read_text()),
        "ending": [info[key] for key in ("finished", "last_step", "best_step", "bad_samples")],
    }


def last_completed(project):
    return int((project.folder / "completed").read_text())


def living(group):
    """The processes of a process group."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
