"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A "warning" costs speed or a feature, and what is "absent" is optional. Only "failed" stops a job."""

    check: str
    status: Literal["ok", "absent", "warning", "failed"]
    detail: str
    fix: str | None = None
